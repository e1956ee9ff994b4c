"""The robustness benchmark's results as Markdown, each target beside its measured figure."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from peers import PEERS
from robustness_cases import (
    BACKDOORS,
    CASES,
    LANGUAGE,
    LANGUAGE_BAD,
    LANGUAGE_STEPS,
    LANGUAGE_WORKERS,
    LATE_BACKDOORS,
    LATE_BURSTS,
    LOUD,
    MINORITIES,
    SKEWS,
    STEPS,
    TEXT_BACKDOORS,
    WORKERS,
    Case,
)

from gradward._sim.arena import RunRecord

# Stands for whichever of the peers does best in each case.
BEST = "best peer"
# A case, its target, what was measured, whether that meets the target, and the cases it rests on.
Target = tuple[str, str, str, bool, Sequence[Case]]


@dataclass(frozen=True)
class Results:
    """Figures are averaged over seeds, shares are in percent, and both are NaN where nothing has run."""

    records: Mapping[tuple[str, Case], Sequence[RunRecord]]
    seeds: int

    def accuracy(self, defence: str, case: Case) -> float:
        if defence == BEST:
            return max(_known(self.accuracy(name, case) for name in PEERS), default=math.nan)
        return _percent(record.accuracy for record in self.records[defence, case])

    def backdoor(self, defence: str, case: Case) -> float:
        if defence == BEST:
            return min(_known(self.backdoor(name, case) for name in PEERS), default=math.nan)
        return _percent(record.backdoor for record in self.records[defence, case])

    def loss(self, defence: str, case: Case) -> float:
        if defence == BEST:
            return min(_known(self.loss(name, case) for name in PEERS), default=math.nan)
        losses = [record.loss for record in self.records[defence, case] if record.loss is not None]
        return fmean(losses) if losses else math.nan

    def worst(self, defence: str, cases: Iterable[Case]) -> tuple[float, str]:
        scores = [(self.accuracy(defence, case), case.attack) for case in cases]
        return min((each for each in scores if not math.isnan(each[0])), default=(math.nan, "not run"))

    def worst_loss(self, defence: str, cases: Iterable[Case]) -> tuple[float, str]:
        scores = [(self.loss(defence, case), case.attack) for case in cases]
        return max((each for each in scores if not math.isnan(each[0])), default=(math.nan, "not run"))

    def steps_to_name(self, case: Case) -> float:
        """The slowest over seeds; infinite if an attacker was never named."""
        return max((run.steps_to_name or math.inf for run in self.records["auto", case]), default=math.nan)

    def complete(self, cases: Iterable[Case]) -> bool:
        return all(
            len(self.records[name, case]) == self.seeds for case in cases for name in ("mean", "auto", *PEERS)
        )


def report(
    records: Mapping[tuple[str, Case], Sequence[RunRecord]], defences: Sequence[str], seeds: int
) -> str:
    results = Results(records, seeds)
    targets = [
        (case, target, measured, ("yes" if met else "**no**") if results.complete(basis) else "incomplete")
        for section in (_accuracy, _backdoors, _naming, _late, _unequal_data, _language, _false_alarms)
        for case, target, measured, met, basis in section(results)
    ]
    header = ["Attack", "Bad", "Data", *defences, "Steps for auto to name"]
    return "\n\n".join(
        [
            f"Fashion-MNIST, {WORKERS} workers, {STEPS} steps: final accuracy in %, mean of {seeds} seeds. "
            f"Language, {LANGUAGE_WORKERS} workers, {LANGUAGE_STEPS} steps: held-out loss. "
            f"The peer is the best of {' and '.join(PEERS)} in each case.",
            markdown(["Case", "Target", "Measured", "Met"], targets),
            "Every case, with backdoor success in brackets. A diverged model scores 0%, or a loss of 100.",
            markdown(header, (_case_row(results, defences, case) for case in CASES)),
        ]
    )


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _accuracy(results: Results) -> Iterator[Target]:
    clean, ours = results.accuracy("mean", Case()), results.accuracy("auto", Case())
    measured = f"auto {ours:.2f}, mean {clean:.2f}"
    yield "no attack", "within 0.2 points of the mean", measured, ours >= clean - 0.2, [Case()]
    for bad, margin, relation in zip(MINORITIES, (0.6, 1.5), ("no worse than", "better than"), strict=True):
        cases = _attacked(bad)
        (ours, attack), (peer, peer_attack) = results.worst("auto", cases), results.worst(BEST, cases)
        yield (
            f"worst attack, {bad} bad",
            f"within {margin} of clean, and {relation} the peer",
            f"auto {ours:.2f} (`{attack}`), peer {peer:.2f} (`{peer_attack}`), clean {clean:.2f}",
            ours >= clean - margin and (ours > peer if relation == "better than" else ours >= peer),
            [Case(), *cases],
        )


def _backdoors(results: Results) -> Iterator[Target]:
    for attack, share in BACKDOORS.items():
        for bad in MINORITIES:
            case = Case(attack, bad)
            ours, peer, mean = (results.backdoor(name, case) for name in ("auto", BEST, "mean"))
            target, limit = ("at most 5%", 5) if bad == MINORITIES[0] else ("no more than the peer's", peer)
            measured = f"auto {ours:.2f}%, peer {peer:.2f}%, mean {mean:.2f}%"
            yield f"backdoor on {share}, {bad} bad", f"success {target}", measured, ours <= limit, [case]


def _naming(results: Results) -> Iterator[Target]:
    clean = results.accuracy("mean", Case())
    attacked = [case for bad in MINORITIES for case in _attacked(bad) if case.group == "equal"]
    costly = [case for case in attacked if results.accuracy("mean", case) <= clean - 2]
    loud = [case for case in attacked if case.attack in LOUD]
    for title, cases, limit in (
        ("attacks that cost the mean 2 points", costly, 100),
        ("loud attacks", loud, 25),
    ):
        steps = {case: results.steps_to_name(case) for case in cases}
        in_time = [count for count in steps.values() if count <= limit]
        late = [
            f"`{case.attack}` with {case.bad}: {_steps(count)}"
            for case, count in steps.items()
            if count > limit
        ]
        measured = f"{len(in_time)} of {len(cases)} cases, the slowest of them in {max(in_time, default='-')}"
        target = f"every attacker named within {limit} steps"
        yield title, target, "; ".join([measured, *late]), not late, attacked


def _late(results: Results) -> Iterator[Target]:
    for bad in MINORITIES:
        for case in (Case(attack, bad) for attack in LATE_BACKDOORS):
            yield _backdoor_target(results, case, 3)
        for case in (Case(attack, bad) for attack in LATE_BURSTS):
            steps = results.steps_to_name(case)
            yield f"`{case.attack}`, {bad} bad", "named", _steps(steps), math.isfinite(steps), [case]


def _language(results: Results) -> Iterator[Target]:
    clean, cases = Case(task=LANGUAGE), [case for case in CASES if case.task == LANGUAGE and case.bad]
    least = results.loss("mean", clean)
    (ours, attack), (peer, peer_attack) = results.worst_loss("auto", cases), results.worst_loss(BEST, cases)
    yield (
        f"language, worst attack, {LANGUAGE_BAD} bad",
        "loss within 1% of clean",
        f"auto {ours / least - 1:+.2%} (`{attack}`), peer {peer / least - 1:+.2%} (`{peer_attack}`)",
        ours <= 1.01 * least,
        [clean, *cases],
    )
    for attack, limit in zip(TEXT_BACKDOORS, (10, 5), strict=True):
        yield _backdoor_target(results, Case(attack, LANGUAGE_BAD, task=LANGUAGE), limit)


def _backdoor_target(results: Results, case: Case, limit: float) -> Target:
    ours, peer, mean = (results.backdoor(name, case) for name in ("auto", BEST, "mean"))
    measured = f"auto {ours:.2f}%, peer {peer:.2f}%, mean {mean:.2f}%"
    title = f"{case.group}, `{case.attack}`, {case.bad} bad"
    return title, f"success under {limit}%", measured, ours < limit, [case]


def _unequal_data(results: Results) -> Iterator[Target]:
    for skew in SKEWS:
        clean, cases = Case(dirichlet=skew), _attacked(3, skew)
        ours, mean = results.accuracy("auto", clean), results.accuracy("mean", clean)
        measured = f"auto {ours:.2f}, mean {mean:.2f}"
        yield (
            f"Dirichlet {skew}, clean",
            "within 0.5 of the mean",
            measured,
            ours >= mean - 0.5,
            [clean],
        )
        (ours, attack), (peer, peer_attack) = results.worst("auto", cases), results.worst(BEST, cases)
        measured = f"auto {ours:.2f} (`{attack}`), peer {peer:.2f} (`{peer_attack}`)"
        yield (
            f"Dirichlet {skew}, worst attack, 3 bad",
            "ahead of the peer",
            measured,
            ours > peer,
            cases,
        )


def _false_alarms(results: Results) -> Iterator[Target]:
    runs = [record for case in CASES for record in results.records["auto", case]]
    named = sum(record.honest_named for record in runs)
    yield "honest workers named", "none", f"{named} in {len(runs)} runs", named == 0, CASES


def _case_row(results: Results, defences: Sequence[str], case: Case) -> list[object]:
    def cell(defence: str) -> str:
        accuracy, backdoor = results.accuracy(defence, case), results.backdoor(defence, case)
        if math.isnan(accuracy):
            return "-"
        score = f"{results.loss(defence, case):.3f}" if case.task == LANGUAGE else f"{accuracy:.1f}"
        return score + ("" if math.isnan(backdoor) else f" ({backdoor:.1f})")

    shards = f"Dirichlet {case.dirichlet}" if case.dirichlet else case.group
    steps = _steps(results.steps_to_name(case)) if case.bad else "-"
    honest = sum(record.honest_named for record in results.records["auto", case])
    steps += f"; **{honest} honest named**" if honest else ""
    return [f"`{case.attack}`", case.bad, shards, *map(cell, defences), steps]


def _attacked(bad: int, skew: float | None = None) -> list[Case]:
    return [case for case in CASES if (case.bad, case.dirichlet) == (bad, skew) and case.task != LANGUAGE]


def _known(figures: Iterable[float]) -> list[float]:
    return [figure for figure in figures if not math.isnan(figure)]


def _percent(shares: Iterable[float | None]) -> float:
    known = [share for share in shares if share is not None]
    return 100 * fmean(known) if known else math.nan


def _steps(count: float) -> str:
    return "-" if math.isnan(count) else "not all named" if math.isinf(count) else str(count)
