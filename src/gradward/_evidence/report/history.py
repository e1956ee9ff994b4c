"""One account of a run, from the verified records of all its logs."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gradward._base.events import Worker
from gradward._evidence import audit as _audit
from gradward._evidence.report import values
from gradward._evidence.report.columns import Grid
from gradward._evidence.report.steps import Step, Steps
from gradward._evidence.report.stretch import Attempt, Entry, Stretch, not_covered, spendings, verdict
from gradward._evidence.report.witnesses import Part, Record, Witnesses, middling


@dataclass(frozen=True)
class History:
    name: str
    verification: _audit.Verification
    stretches: list[Stretch]
    steps_in_a_column: int

    @property
    def attempts(self) -> list[Attempt]:
        return list(dict.fromkeys(stretch.attempt for stretch in self.stretches))

    def who(self, stretch: Stretch, worker: Worker) -> Worker | values.Former:
        """What that stretch's worker is called now."""
        seat, now = stretch.attempt.seat_of.get(worker), self.stretches[-1].attempt.seats
        return (
            now[seat] if seat is not None and seat in now else values.Former(worker, stretch.attempt.number)
        )

    def entries(self, *kinds: str) -> list[tuple[Stretch, Entry]]:
        return [(each, entry) for each in self.stretches for entry in each.entries if entry.kind in kinds]


def read_history(folder: Path, keys: Iterable[Path], heads: Iterable[Path], allow_missing: bool) -> History:
    witnesses, grid = Witnesses(), Grid()
    verification = _audit.verify(folder, keys, heads, allow_missing, witnesses.hear)
    readers = {log.name: _audit.read(folder / log.name) for log in verification.logs}
    stretches: list[Stretch] = []
    for number, parts in enumerate(witnesses.believed(verification), 1):
        main, entries = middling(parts), _merged(parts)
        joined = [each for some in entries.values() for each in some if each.kind == "joined" and each.agreed]
        attempt = Attempt.of(main.token, number, main.start["data"], joined, len(parts))
        stretches += _Teller(attempt, entries, grid).tell(_records(readers[main.log], main))
    for index, stretch in enumerate(stretches):
        stretch.parent = _parent(stretch, stretches[:index])
    return History(values.text(folder.resolve().name, 80), verification, stretches, grid.width)


def _records(reader: Iterator[Record], part: Part) -> Iterator[Record]:
    """Leaves the reader just past the start record of the log's next attempt."""
    onward = itertools.dropwhile(lambda record: record["seq"] < part.start["seq"], reader)
    return itertools.takewhile(lambda record: record["seq"] < part.until, onward)


def _merged(parts: list[Part]) -> dict[int, list[Entry]]:
    """Each event once, by how many times the guard had been resumed before."""
    found: dict[tuple[object, ...], Entry] = {}
    merged: dict[int, list[Entry]] = {}
    for part in parts:
        resumptions = 0
        for record in part.events():
            resumptions += record["kind"] == "resumed"
            # An end record's summary holds the keeper's own path.
            data = None if record["kind"] == "end" else repr(record["data"])
            key = resumptions, record["kind"], record["step"], record["message"], *record["workers"], data
            if key not in found:
                found[key] = _entry(record)
                merged.setdefault(resumptions, []).append(found[key])
            found[key].logs.add(part.log)
    for entry in found.values():
        entry.agreed = 2 * len(entry.logs) > len(parts)
    return merged


def _entry(record: Record) -> Entry:
    kind, step, data = record["kind"], values.whole(record["step"]), record["data"]
    workers = values.workers(record["workers"])
    entry = Entry(
        values.text(kind, 30),
        step,
        values.number(record["time"]),
        values.text(record["message"], 700),
        workers,
    )
    if kind == "named":
        entry.verdicts = (verdict(data, workers, step),)
    elif kind == "resumed":
        carried = values.sequence(data.get("verdicts"))[: values.MOST_WORKERS]
        entry.verdicts = tuple(verdict(values.mapping(each), (), step) for each in carried)
        entry.origin = values.text(data.get("origin"), 100)
    elif kind == "privacy":
        entry.spendings = tuple(spendings(data))
    elif kind == "left_out":
        entry.span = values.whole(data.get("of"))
    elif kind == "refused":
        entry.error = values.text(data.get("error"), 40)
    elif kind == "rolled_back":
        entry.to_step, entry.complete = values.whole(data.get("to_step")), data.get("complete") is True
    elif kind in ("checkpoint", "manifest"):
        entry.path, entry.sha256 = str(data.get("path"))[:4096], values.text(data.get("sha256"), 64)
    return entry


class _Teller:
    """Follows an attempt's steps in one log. Each time that the guard is resumed, a stretch begins."""

    def __init__(self, attempt: Attempt, entries: dict[int, list[Entry]], grid: Grid) -> None:
        self._attempt, self._entries, self._grid = attempt, entries, grid
        self._stretches: list[Stretch] = []
        self._resumptions = 0
        self._named: dict[tuple[Worker, int], Entry] = {}

    def tell(self, records: Iterator[Record]) -> list[Stretch]:
        stretch = self._begin(0)
        for record in records:
            kind, step, data = record["kind"], values.whole(record["step"]), record["data"]
            if kind == "step":
                stretch.steps.add(Step(step, record["workers"], data))
            elif kind == "metric" and (value := values.number(data.get("value"))) is not None:
                stretch.metric.add(step, value)
            elif kind == "named":
                self._look_closely(stretch, step, values.workers(record["workers"]))
            elif kind in ("loss_spike", "metric_drop"):
                stretch.steps.note_alarm()
            elif kind == "gap":
                stretch.holes = True
            elif kind == "resumed":
                self._resumptions += 1
                stretch = self._begin(step)
            elif kind == "end":
                self._attempt.closed = True
                self._attempt.not_covered = not_covered(data) or self._attempt.not_covered
        stretch.steps.rest()
        # What only other logs hold is still shown.
        stretch.entries += [entry for _, later in sorted(self._entries.items()) for entry in later]
        return self._stretches

    def _begin(self, step: int) -> Stretch:
        entries = sorted(self._entries.pop(self._resumptions, []), key=lambda entry: entry.step)
        if self._stretches:
            self._stretches[-1].steps.rest()
            if not self._stretches[-1].steps.count:
                entries = self._stretches.pop().entries + entries
        verdicts = (
            each for each in entries if each.agreed and each.kind in ("named", "group_named", "resumed")
        )
        steps = Steps(
            self._attempt.rows, self._grid, (worker for each in verdicts for worker in each.workers)
        )
        self._stretches.append(Stretch(self._attempt, steps, step, self._resumptions, entries=entries))
        self._named = {
            (entry.verdicts[0].worker, entry.step): entry
            for entry in entries
            if entry.kind == "named" and entry.agreed
        }
        return self._stretches[-1]

    def _look_closely(self, stretch: Stretch, step: int, workers: tuple[Worker, ...]) -> None:
        for worker in workers:
            if (worker, step) in self._named and worker in self._attempt.rows:
                self._named[worker, step].close_up = stretch.steps.close_up(self._attempt.rows[worker])


def _parent(stretch: Stretch, earlier: list[Stretch]) -> Stretch | None:
    """The stretch that saved the state from which this one went on. Failing that, the latest that fits."""
    if not stretch.resumptions:
        return None
    origins = [entry.origin for entry in stretch.entries if entry.kind == "resumed" and entry.agreed]
    if origins and (token := origins[-1].rpartition("/")[0]):
        if saver := next((each for each in earlier if each.origin == origins[-1]), None):
            return saver
        if token != stretch.attempt.token and all(each.attempt.token != token for each in earlier):
            return None
    begun = [each for each in reversed(earlier) if each.begins <= stretch.begins]
    # If the end of a log is lost, the checkpoint is from beyond it.
    return next((each for each in begun if stretch.begins <= each.ends), begun[0] if begun else None)
