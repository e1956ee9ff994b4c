"""Plans and runs an experiment: every attack against every defence, over several seeds."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.version import __version__
from gradward._sim.arena.baselines import UNDEFENDED
from gradward._sim.arena.defences import (
    TOPOLOGY_SEPARATOR,
    GossipDefence,
    TreeDefence,
    make_defence,
)
from gradward._sim.arena.records import NO_ATTACK, ResultStore, RunRecord, RunSettings, run_key
from gradward._sim.arena.simulation import simulate
from gradward._sim.arena.task import Task
from gradward._sim.attacks import ATTACKS, make_attack

EVERY_ATTACK = "all"
FLAT = "flat"


@dataclass(frozen=True)
class RunSpec:
    """One run of an experiment: an attack, a defence and a seed."""

    attack: str
    defence: str
    settings: RunSettings

    def __str__(self) -> str:
        return f"{self.attack} against {self.defence}, seed {self.settings.seed}"


@dataclass(frozen=True)
class Experiment:
    """A grid of attacks, defences and seeds.

    `seeds` counts up from the seed in `settings`. `f` is what the rules that need it are told.
    """

    attacks: tuple[str, ...]
    defences: tuple[str, ...]
    settings: RunSettings
    seeds: int
    f: int

    def runs(self) -> Iterator[RunSpec]:
        """Seed by seed, so that an interrupted experiment has whole tables."""
        for seed in range(self.settings.seed, self.settings.seed + self.seeds):
            for attack in self.attacks:
                for defence in self.defences:
                    yield RunSpec(attack, defence, dataclasses.replace(self.settings, seed=seed))

    def tolerances(self) -> dict[str, dict[str, Any]]:
        """What each defence with a topology withstands."""
        made = (
            make_defence(name, self.settings, self.f) for name in self.defences if TOPOLOGY_SEPARATOR in name
        )
        return {each.name: each.report for each in made if isinstance(each, TreeDefence | GossipDefence)}

    def stored(self, task: Task, run: RunSpec, store: ResultStore | None) -> RunRecord | None:
        return store.records.get(self._key(task, run)) if store else None

    def execute(
        self, task: Task, run: RunSpec, store: ResultStore | None, on_step: Callable[[], None]
    ) -> RunRecord:
        defence = make_defence(run.defence, run.settings, self.f)
        record = simulate(task, run.attack, defence, run.settings, on_step)
        if store:
            store.add(self._key(task, run), record)
        return record

    def _key(self, task: Task, run: RunSpec) -> str:
        return run_key(
            task.fingerprint, run.attack, run.defence, run.settings, task.name, self.f, __version__
        )


def plan_experiment(
    attacks: Sequence[str],
    defences: Sequence[str],
    settings: RunSettings,
    *,
    seeds: int = 1,
    f: int | None = None,
    topologies: Sequence[str] = (FLAT,),
) -> Experiment:
    """An experiment that includes both baselines, with every name checked before anything is trained."""
    if seeds < 1:
        raise ConfigError(f"seeds must be at least 1, not {seeds}.")
    named = [name for spec in _separated(attacks) for name in (ATTACKS if spec == EVERY_ATTACK else [spec])]
    placed = [
        name if topology == FLAT or TOPOLOGY_SEPARATOR in name else f"{name}{TOPOLOGY_SEPARATOR}{topology}"
        for name in _separated(defences)
        for topology in _separated(topologies)
    ]
    experiment = Experiment(
        attacks=tuple(dict.fromkeys([NO_ATTACK, *named])),
        defences=tuple(dict.fromkeys([UNDEFENDED, *placed])),
        settings=settings,
        seeds=seeds,
        f=settings.attackers if f is None else f,
    )
    for spec in experiment.attacks[1:]:
        start = make_attack(spec, seed=0, in_arena=True).schedule.start
        if not settings.attackers:
            raise ConfigError(
                f"Nobody can carry out {spec!r}. Use at least 1 attacker, or the attack 'none'."
            )
        if start >= settings.steps:
            raise ConfigError(
                f"{spec!r} would never start in {settings.steps} steps. Start earlier or run longer."
            )
    for name in experiment.defences:
        make_defence(name, settings, experiment.f)
    return experiment


def _separated(lists: Sequence[str]) -> Iterator[str]:
    """The names in comma-separated lists. Commas inside brackets belong to a name's options."""
    for text in lists:
        depth = begin = 0
        for position, letter in enumerate(text):
            depth += (letter in "([") - (letter in ")]")
            if letter == "," and depth == 0:
                yield text[begin:position].strip()
                begin = position + 1
        yield text[begin:].strip()
