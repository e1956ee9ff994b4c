"""From the samples to flags and triggers."""

import itertools

import numpy as np

from gradward._base.text import plural
from gradward._data.screening.backdoor.features import OrdinaryFeatures
from gradward._data.screening.backdoor.looks import FEWEST, Floats, Indices, Looks, nearest, some
from gradward._data.screening.backdoor.search import backdoors, image_space, table_space
from gradward._data.screening.backdoor.verdict import Evidence
from gradward._data.screening.backdoor.words import find_trigger_words
from gradward._data.screening.samples import Flag, Progress, Result, Samples, Trigger

_STAGE = "backdoors"


def find_backdoors(samples: Samples, *, seed: int, progress: Progress) -> Result:
    labels = samples.labels
    if labels is None or not (labels >= 0).any():
        return _untested("labels")
    sizes = np.unique(labels[labels >= 0], return_counts=True)[1]
    if len(sizes) < 2 or sizes.max() < FEWEST + 2:
        return _untested(f"two classes, one of them with at least {FEWEST + 2} samples")
    rng, done = np.random.default_rng(seed), itertools.count(1)
    tables = [table for table in (samples.table, samples.features) if table is not None and table.size]
    total = 2 + 4 * (samples.images is not None) + 2 * len(tables)

    def step() -> None:
        progress(_STAGE, min(next(done), total - 1), total)

    progress(_STAGE, 0, total)
    words = Result() if samples.texts is None else find_trigger_words(samples.texts, labels)
    flags, triggers = {flag.index: flag for flag in words.flags}, list(words.triggers)
    spaces = [] if samples.images is None else [image_space(samples.images, labels, rng)]
    spaces += [table_space(table, labels, rng) for table in tables]
    if spaces and not any(space.looks.classes for space in spaces):
        progress(_STAGE, total, total)
        return _untested(f"a class with at least {FEWEST} samples that differ from each other")
    step()
    innocent = (lambda _: False) if samples.table is None else OrdinaryFeatures(samples.table, labels).explain
    for found in backdoors(spaces, rng, step, innocent) if spaces else ():
        if sum(int(index) in flags for index in found.members) > len(found.members) / 2:
            continue
        pattern, reason = _pattern(found, samples, spaces[0].looks, rng), _reason(found)
        for label in np.unique(labels[found.members]).tolist():
            triggers.append(
                Trigger(label, tuple(found.members[labels[found.members] == label].tolist()), pattern)
            )
        sure = (0.5 if found.relabelled else 0.35) / (1 + found.blur)
        for index in found.members.tolist():
            score = 0.5 + sure * float(np.clip(found.mark.scores[index], 0, 1))
            flags.setdefault(index, Flag(index, "backdoor", score, reason))
    progress(_STAGE, total, total)
    notes: tuple[str, ...] = ()
    untested = words.untested
    if small := int((sizes < FEWEST).sum()):
        share = f"{small:,} of the {len(sizes):,} classes"
        notes = (f"Backdoors were not looked for in {share}: they have fewer than {FEWEST} samples.",)
        if 2 * sizes[sizes < FEWEST].sum() > sizes.sum():
            untested = {"backdoor": notes[0]}
    if 2 * sizes.sum() < len(labels):
        untested = {
            "backdoor": f"Backdoors were looked for only in the {sizes.sum():,} samples with a label."
        }
    return Result(tuple(flags[index] for index in sorted(flags)), tuple(triggers), notes, untested)


def _untested(need: str) -> Result:
    return Result(untested={"backdoor": f"Backdoors were not looked for: that needs {need}."})


def _reason(found: Evidence) -> str:
    group = f"One of {plural(len(found.members), 'sample')} that share a pattern"
    if not found.relabelled:
        return (
            f"{group} and are otherwise unrelated; {found.purity:.0%} of all samples with the pattern "
            "have this label. The labels may be right: a watermark looks the same."
        )
    return (
        f"{group} and otherwise look like another class: {found.agreement:.0%} of the samples most like them "
        f"have their label, where {found.usual:.0%} is usual."
    )


def _pattern(found: Evidence, samples: Samples, looks: Looks, rng: np.random.Generator) -> Floats | None:
    """How the members differ from the samples most like them, wherever that is more than noise."""
    rows = samples.images if samples.images is not None else samples.table
    if rows is None or found.mark.pattern is not None:
        return found.mark.pattern
    asked = some(found.members, 400, rng)
    pool: Indices = np.flatnonzero(looks.distinct & ~(found.mark.scores > 0.5))
    twins = nearest(looks.points, asked, pool, 1)[0][:, 0]
    differences = rows[asked].astype(np.float64) - rows[twins]
    mean = differences.mean(axis=0)
    clear = np.abs(mean) > 3 * differences.std(axis=0) / np.sqrt(len(asked))
    limit = np.finfo(np.float32).max
    return np.asarray(np.clip(mean * clear if clear.any() else mean, -limit, limit), np.float32)
