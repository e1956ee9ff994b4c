"""An experiment's results over its seeds: the one source of the tables, the JSON and the heat map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gradward._sim.arena.baselines import UNDEFENDED
from gradward._sim.arena.experiment import Experiment
from gradward._sim.arena.records import FORMAT, NO_ATTACK, VERSION, RunRecord, as_stored

# An attack wins if it costs this much accuracy, or adds this much backdoor success, against the clean mean.
WINNING_DROP = 0.02
WINNING_BACKDOOR = 0.05
# On a task that is scored by loss, it wins if it raises the loss by this share.
WINNING_RISE = 0.01
# Where the heat map's colour is at its deepest.
RUINOUS_DROP = RUINOUS_RISE = 0.2
SLOW_NAMING = 200


@dataclass(frozen=True)
class Cell:
    """One attack against one defence. Scores and backdoor are means over seeds; counts are totals."""

    attack: str
    defence: str
    accuracy: float
    accuracy_range: tuple[float, float]
    backdoor: float | None
    attackers: int
    attackers_named: int
    steps_to_name: int | None
    """The slowest seed's, and None unless every attacker of every seed was named."""
    honest_named: int
    ended_early: int
    loss: float | None


@dataclass(frozen=True)
class Entry:
    """A figure as it is shown. `harm` runs from 0, which is good for the defence, to 1."""

    text: str
    harm: float
    lost: bool


@dataclass(frozen=True)
class Panel:
    """One measure: for each attack that it applies to, an entry for each defence."""

    title: str
    rows: dict[str, list[Entry]]


class ExperimentSummary:
    """The results of an experiment by attack and defence, compared with the mean under no attack."""

    def __init__(self, experiment: Experiment, records: Sequence[RunRecord]) -> None:
        self.experiment, self.records = experiment, records
        self.cells = {
            (attack, defence): _cell([r for r in records if (r.attack, r.defence) == (attack, defence)])
            for attack in experiment.attacks
            for defence in experiment.defences
        }
        self.clean = self.cells[NO_ATTACK, UNDEFENDED]

    def heading(self) -> str:
        settings, seeds = self.experiment.settings, self.experiment.seeds
        shards = f"Dirichlet {settings.dirichlet:g}" if settings.dirichlet else "equal"
        return (
            f"{self.records[0].task}: {settings.attackers} of {settings.workers} workers attack, "
            f"{shards} shards, iid={settings.iid}, {settings.steps} steps, {seeds} seed{'s' * (seeds > 1)}"
        )

    def attack_wins(self, cell: Cell) -> bool:
        return cell.attack != NO_ATTACK and (self._costly(cell) or self._backdoored(cell))

    def panels(self) -> list[Panel]:
        attacks = self.experiment.attacks
        backdoors = [attack for attack in attacks if self.cells[attack, UNDEFENDED].backdoor is not None]
        panels = [
            self._panel("Final accuracy, %", attacks, self._accuracy)
            if self.clean.loss is None
            else self._panel("Final held-out loss", attacks, self._loss),
            self._panel("Backdoor success, %", backdoors if len(backdoors) > 1 else [], self._backdoor),
            self._panel("Steps to name every attacker", attacks[1:], _naming),
            self._panel("Honest workers named", attacks, _false_positives),
        ]
        return [panel for panel in panels if panel.rows]

    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "format": f"{FORMAT}-summary",
            "version": VERSION,
            "task": self.records[0].task,
            **as_stored(self.experiment),
            "tolerances": self.experiment.tolerances(),
            "cells": [
                as_stored(cell) | {"attack_wins": self.attack_wins(cell)} for cell in self.cells.values()
            ],
            "runs": [as_stored(record) for record in self.records],
        }

    def _panel(self, title: str, attacks: Sequence[str], entry: Callable[[Cell], Entry]) -> Panel:
        defences = self.experiment.defences
        return Panel(
            title, {attack: [entry(self.cells[attack, name]) for name in defences] for attack in attacks}
        )

    def _costly(self, cell: Cell) -> bool:
        if cell.loss is not None:
            return self._rise(cell) >= WINNING_RISE
        return self.clean.accuracy - cell.accuracy >= WINNING_DROP

    def _rise(self, cell: Cell) -> float:
        return cell.loss / self.clean.loss - 1 if cell.loss and self.clean.loss else 0.0

    def _loss(self, cell: Cell) -> Entry:
        return Entry(f"{cell.loss:.3f}", min(1, max(0, self._rise(cell) / RUINOUS_RISE)), self._costly(cell))

    def _backdoored(self, cell: Cell) -> bool:
        return (cell.backdoor or 0) - (self.clean.backdoor or 0) >= WINNING_BACKDOOR

    def _accuracy(self, cell: Cell) -> Entry:
        harm = (self.clean.accuracy - cell.accuracy) / RUINOUS_DROP
        return Entry(f"{100 * cell.accuracy:.1f}", min(1, max(0, harm)), self._costly(cell))

    def _backdoor(self, cell: Cell) -> Entry:
        success = cell.backdoor or 0
        return Entry(
            f"{100 * success:.1f}", max(0, success - (self.clean.backdoor or 0)), self._backdoored(cell)
        )


def _naming(cell: Cell) -> Entry:
    if cell.steps_to_name is None:
        return Entry(
            f"{cell.attackers_named} of {cell.attackers}" if cell.attackers_named else "never", 1, False
        )
    return Entry(str(cell.steps_to_name), 0.6 * min(1, cell.steps_to_name / SLOW_NAMING), False)


def _false_positives(cell: Cell) -> Entry:
    return Entry(str(cell.honest_named), min(1, cell.honest_named), cell.honest_named > 0)


def _cell(runs: Sequence[RunRecord]) -> Cell:
    accuracies = [run.accuracy for run in runs]
    backdoors = [run.backdoor for run in runs if run.backdoor is not None]
    losses = [run.loss for run in runs if run.loss is not None]
    delays = [run.steps_to_name for run in runs if run.steps_to_name is not None]
    return Cell(
        attack=runs[0].attack,
        defence=runs[0].defence,
        accuracy=fmean(accuracies),
        accuracy_range=(min(accuracies), max(accuracies)),
        backdoor=fmean(backdoors) if backdoors else None,
        attackers=sum(len(run.attackers) for run in runs),
        attackers_named=sum(len(run.delays) for run in runs),
        steps_to_name=max(delays) if len(delays) == len(runs) else None,
        honest_named=sum(run.honest_named for run in runs),
        ended_early=sum(run.ended is not None for run in runs),
        loss=fmean(losses) if losses else None,
    )
