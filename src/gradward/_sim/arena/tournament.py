"""Every attack against every defence, over several seeds."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gradward._base.errors import ConfigError
from gradward._base.version import __version__
from gradward._sim.arena.defences import ON, UNDEFENDED, Gossip, Grouped, make_defence
from gradward._sim.arena.record import NO_ATTACK, Record, Settings
from gradward._sim.arena.simulation import run
from gradward._sim.arena.store import Store, run_key
from gradward._sim.arena.task import Task
from gradward._sim.attacks import ATTACKS, make_attack

EVERY_ATTACK = "all"
FLAT = "flat"


@dataclass(frozen=True)
class Bout:
    """One run that is yet to be played."""

    attack: str
    defence: str
    settings: Settings

    def __str__(self) -> str:
        return f"{self.attack} against {self.defence}, seed {self.settings.seed}"


@dataclass(frozen=True)
class Tournament:
    """`seeds` counts up from the seed in `settings`. `f` is what the rules that need it are told."""

    attacks: tuple[str, ...]
    defences: tuple[str, ...]
    settings: Settings
    seeds: int
    f: int

    def bouts(self) -> Iterator[Bout]:
        """Seed by seed, so that an interrupted tournament has whole tables."""
        for seed in range(self.settings.seed, self.settings.seed + self.seeds):
            for attack in self.attacks:
                for defence in self.defences:
                    yield Bout(attack, defence, dataclasses.replace(self.settings, seed=seed))

    def tolerances(self) -> dict[str, dict[str, Any]]:
        """What each defence with a topology withstands."""
        made = (make_defence(name, self.settings, self.f) for name in self.defences if ON in name)
        return {each.name: each.report for each in made if isinstance(each, Grouped | Gossip)}

    def stored(self, task: Task, bout: Bout, store: Store | None) -> Record | None:
        return store.records.get(self._key(task, bout)) if store else None

    def play(self, task: Task, bout: Bout, store: Store | None, on_step: Callable[[], None]) -> Record:
        defence = make_defence(bout.defence, bout.settings, self.f)
        record = run(task, bout.attack, defence, bout.settings, on_step)
        if store:
            store.add(self._key(task, bout), record)
        return record

    def _key(self, task: Task, bout: Bout) -> str:
        return run_key(
            task.fingerprint, bout.attack, bout.defence, bout.settings, task.name, self.f, __version__
        )


def plan(
    attacks: Sequence[str],
    defences: Sequence[str],
    settings: Settings,
    *,
    seeds: int = 1,
    f: int | None = None,
    topologies: Sequence[str] = (FLAT,),
) -> Tournament:
    """A tournament that includes both baselines, with every name checked before anything is trained."""
    if seeds < 1:
        raise ConfigError(f"seeds must be at least 1, not {seeds}.")
    named = [name for spec in _separated(attacks) for name in (ATTACKS if spec == EVERY_ATTACK else [spec])]
    placed = [
        name if topology == FLAT or ON in name else f"{name}{ON}{topology}"
        for name in _separated(defences)
        for topology in _separated(topologies)
    ]
    tournament = Tournament(
        attacks=tuple(dict.fromkeys([NO_ATTACK, *named])),
        defences=tuple(dict.fromkeys([UNDEFENDED, *placed])),
        settings=settings,
        seeds=seeds,
        f=settings.attackers if f is None else f,
    )
    for spec in tournament.attacks[1:]:
        start = make_attack(spec, seed=0).schedule.start
        if not settings.attackers:
            raise ConfigError(
                f"Nobody can carry out {spec!r}. Use at least 1 attacker, or the attack 'none'."
            )
        if start >= settings.steps:
            raise ConfigError(
                f"{spec!r} would never start in {settings.steps} steps. Start earlier or run longer."
            )
    for name in tournament.defences:
        make_defence(name, settings, tournament.f)
    return tournament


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
