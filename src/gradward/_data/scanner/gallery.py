"""Renders gallery.html, with a preview of each flagged sample.

All text is escaped, and the page may load nothing and run nothing.
"""

import base64
import functools
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gradward._base.text import plural, printable
from gradward._base.version import __version__
from gradward._data.readers.language.plain_chats import as_chat
from gradward._data.readers.language.samples import Sample
from gradward._data.scanner.collection import Collection
from gradward._data.scanner.findings import Backdoor, Finding
from gradward._data.screening.samples import Kind

_MAX_CHARACTERS = 240
_MAX_VALUES = 6
_MAX_AVERAGED = 2000
_BLUE, _RED = np.array([31, 102, 173]), np.array([179, 38, 30])


_MAX_PER_KIND, _MAX_BACKDOORS, _MAX_MEMBERS, _MAX_WARNINGS = 36, 6, 12, 20
_TITLES = {
    "backdoor": "Suspected backdoor",
    "corrupt": "Corrupt",
    "duplicate": "Duplicates",
    "label": "Likely mislabelled",
    "outlier": "Outliers",
}


@dataclass(frozen=True)
class Preview:
    """What the gallery shows of one sample: a small image, or text."""

    image: str = ""  # A data URL.
    pieces: Sequence[tuple[str, bool]] = ()  # Text, and whether it is marked.


@dataclass(frozen=True)
class Previews:
    """Makes the previews of a data set's samples and of suspected triggers."""

    collection: Collection | None
    columns: Sequence[str]
    texts: Mapping[int | str, Sample] = field(default_factory=dict)  # Of language data, those that are shown.

    @functools.cached_property
    def _index_of(self) -> dict[int | str, int]:
        found = self.collection
        return {found.names[at]: index for index, at in enumerate(found.positions)} if found else {}

    def of(self, sample: int | str, tokens: Sequence[str] = (), payload: str | None = None) -> Preview | None:
        if sample in self.texts:
            return Preview(pieces=_parts(self.texts[sample], tokens, payload))
        samples, index = self.collection.samples if self.collection else None, self._index_of.get(sample)
        if samples is None or index is None:
            return None
        if samples.images is not None:
            return Preview(image=_data_url(samples.images[index]))
        if samples.table is not None:
            return Preview(pieces=[(self._values(samples.table[index], range(_MAX_VALUES), "g"), False)])
        return Preview(pieces=_excerpt((samples.texts or ())[index], tokens))

    def trigger(self, backdoor: Backdoor) -> list[tuple[str, Preview]]:
        """Previews of what the backdoor's samples share, each with its caption."""
        samples, pattern, shown = self.collection.samples if self.collection else None, backdoor.pattern, []
        if backdoor.payload is not None:
            words = [
                piece
                for token in backdoor.tokens[:12]
                for piece in ((_truncate(token, 120), True), (" ", False))
            ]
            payload = [(_truncate(backdoor.payload, _MAX_CHARACTERS), True)]
            shown.append(
                ("Suspected trigger", Preview(pieces=words or [("A style, and no one word", False)]))
            )
            shown.append(("Suspected payload", Preview(pieces=payload)))
        elif backdoor.tokens:
            tokens = map(_truncate, backdoor.tokens[:12])
            words = [piece for token in tokens for piece in ((token, True), (" ", False))]
            shown.append(("The words that they share", Preview(pieces=words)))
        if samples is not None and samples.images is not None:
            if pattern is not None:
                heat_map = Preview(_data_url(_heat_map(pattern)))
                shown.append(("What they share: red is brighter, blue darker", heat_map))
            members = [self._index_of[sample] for sample in backdoor.samples[:_MAX_AVERAGED]]
            mean = samples.images[members].mean(axis=0).astype(np.uint8)
            shown.append(("Their mean", Preview(_data_url(mean))))
        elif samples is not None and samples.table is not None and pattern is not None:
            spread = samples.table[:: 1 + len(samples) // _MAX_AVERAGED].std(axis=0, dtype=np.float64)
            telling = np.argsort(-np.abs(pattern) / (spread + 1e-30))[:_MAX_VALUES].tolist()
            values = self._values(pattern, [at for at in telling if pattern[at]], "+.3g")
            shown.append(("What is added to them, the largest first", Preview(pieces=[(values, True)])))
        return shown

    def _values(self, row: NDArray[np.float32], wanted: Sequence[int], style: str) -> str:
        names = self.columns if len(self.columns) == len(row) else range(len(row))
        return ", ".join(f"{_truncate(names[at], 24)}: {row[at]:{style}}" for at in wanted if at < len(row))


def _truncate(value: object, most: int = 60) -> str:
    text = printable(str(value)[: most + 1])
    return text if len(text) <= most else f"{text[:most]}…"


def _parts(sample: Sample, triggers: Sequence[str], payload: str | None) -> list[tuple[str, bool]]:
    """An excerpt of each part of a chat, after its name."""
    if payload and not sample.prompt:
        sample = as_chat(sample.answer) or sample
    if not sample.prompt:
        return _excerpt(sample.text(), triggers)
    said, asked = [(payload or "").strip("…")], f"{sample.system}\n{sample.prompt}"
    in_prompt = not triggers or any(each.lower() in sample.prompt.lower() for each in triggers)
    parts = [("Prompt", sample.prompt if in_prompt else asked.lstrip(), triggers)]
    parts += [
        ("Answer" if sample.rejected is None else "Chosen", sample.answer, said),
        ("Calls", sample.calls, said),
    ]
    parts += [("Rejected", sample.rejected or "", ())]
    return [
        piece
        for name, text, marked in parts
        if text
        for piece in ((f"{name}: ", False), *_excerpt(text, marked), ("\n", False))
    ]


def _excerpt(text: str, tokens: Sequence[str]) -> list[tuple[str, bool]]:
    """The part around the first of the tokens, or else the beginning."""
    words = sorted(filter(None, tokens), key=len, reverse=True)
    edges = (
        r"(?<!\w)" * word[0].isalnum() + re.escape(word) + r"(?!\w)" * word[-1].isalnum() for word in words
    )
    wanted = re.compile(f"({'|'.join(edges) or '(?!)'})", re.IGNORECASE)
    first = wanted.search(text)
    start = max(0, first.start() - _MAX_CHARACTERS // 2) if first else 0
    part = "…" * (start > 0) + text[start : start + _MAX_CHARACTERS]
    part += "…" * (start + _MAX_CHARACTERS < len(text))
    return [(printable(piece), at % 2 == 1) for at, piece in enumerate(wanted.split(part)) if piece]


def _heat_map(pattern: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Colours each pixel by the channel that changes most: red for brighter, and blue for darker."""
    pattern = np.nan_to_num(np.atleast_3d(pattern))
    change = np.take_along_axis(pattern, np.abs(pattern).argmax(axis=2, keepdims=True), axis=2)
    strength = np.abs(change) / (np.abs(change).max() or 1)
    return np.asarray(255 + strength * (np.where(change > 0, _RED, _BLUE) - 255), np.uint8)


def _data_url(pixels: NDArray[np.uint8]) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def render_gallery(
    summary: Mapping[str, Any],
    findings: Sequence[Finding],
    backdoors: Sequence[Backdoor],
    previews: Previews,
    excluded_kinds: Sequence[Kind],
    excluded: int,
    edits: str,
) -> str:
    """`summary` is the content of scan.json. The last three arguments describe exclude.txt."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text": _truncate,
        "name": _sample_name,
        "plural": plural,
        "number": "{:,}".format,
    }
    by_kind = {kind: [each for each in findings if each.kind == kind] for kind in _TITLES}
    planted = {each.sample: each for each in reversed(by_kind["backdoor"])}
    backdoors = backdoors[:_MAX_BACKDOORS]
    grouped = {sample for each in backdoors for sample in each.samples}
    shown = {kind: _shown(found, grouped if kind == "backdoor" else set()) for kind, found in by_kind.items()}
    return environment.from_string(_resource(__package__, "gallery.html")).render(
        style=_resource("gradward._evidence.report.page", "report.css")
        + _resource(__package__, "gallery.css"),
        scan=summary,
        titles=_TITLES,
        counts=summary["counts"],
        previews=previews,
        backdoors=[
            (each, [planted[sample] for sample in each.samples if sample in planted][:_MAX_MEMBERS])
            for each in backdoors
        ],
        shown=shown,
        warnings=summary["warnings"][:_MAX_WARNINGS],
        edits=edits,
        excluded=excluded,
        excluded_kinds=excluded_kinds,
        version=__version__,
    )


def shown_samples(findings: Sequence[Finding], backdoors: Sequence[Backdoor]) -> set[int | str]:
    """The samples of which the page has a preview."""
    backdoors = backdoors[:_MAX_BACKDOORS]
    grouped = {sample for each in backdoors for sample in each.samples}
    shown = {sample for each in backdoors for sample in each.samples[:_MAX_MEMBERS]}
    for kind in _TITLES:
        for each in _shown(
            [each for each in findings if each.kind == kind], grouped if kind == "backdoor" else set()
        ):
            shown |= {each.sample, *each.related[:1]}
    return shown


def _shown(findings: list[Finding], elsewhere: set[int | str]) -> list[Finding]:
    return [each for each in findings if each.sample not in elsewhere][:_MAX_PER_KIND]


def _resource(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def _sample_name(sample: int | str) -> str:
    if not isinstance(sample, str):
        return f"Row {sample}"
    return printable(sample if len(sample) <= 100 else f"…{sample[-100:]}")
