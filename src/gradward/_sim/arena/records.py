"""The settings and the result of one run, and the file of results from which an arena resumes."""

import dataclasses
import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.files import sync_file

NO_ATTACK = "none"
FORMAT = "gradward-arena"
VERSION = 1
# A held-out loss is capped at this, which a diverged model scores. JSON has no infinity.
WORST_LOSS = 100.0
MAX_LINE = 1 << 20
OPENING = f'{{"format": "{FORMAT}"'.encode()


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The size of a simulated cluster and how its data are split.

    The seed fixes the first weights, the shards, the batches and who attacks. `iid` is what guards are told,
    by default the truth. With `pooled` there are no shards: every worker draws from all the data.
    """

    workers: int = 16
    attackers: int = 3
    steps: int = 600
    batch: int = 32
    dirichlet: float | None = None
    iid: bool | None = None
    seed: int = 0
    pooled: bool = False

    def __post_init__(self) -> None:
        for name, least in (("workers", 1), ("attackers", 0), ("steps", 1), ("batch", 1), ("seed", 0)):
            if getattr(self, name) < least:
                raise ConfigError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if self.attackers >= self.workers:
            raise ConfigError(
                f"{self.attackers} attackers among {self.workers} workers leave nobody honest. "
                "Use fewer attackers or more workers."
            )
        if self.dirichlet is not None and not 0 < self.dirichlet < math.inf:
            raise ConfigError(f"dirichlet must be a positive number, such as 0.5, not {self.dirichlet}.")
        if self.iid is None:
            object.__setattr__(self, "iid", self.pooled or self.dirichlet is None)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One run's result. Shares are fractions, and steps count from 0."""

    task: str
    attack: str
    defence: str
    settings: RunSettings
    accuracy: float
    backdoor: float | None
    """The backdoor's success, for attacks that plant one and, as their baseline, for no attack."""
    attackers: tuple[int, ...]
    start: int
    """The step at which the attack began."""
    named: tuple[tuple[int, int], ...]
    """Each named worker, with the step at which it was named."""
    honest_left_out: float
    attackers_left_out: float
    """These two are shares of worker-steps."""
    ended: str | None = None
    """Why the run ended early, if it did."""
    warnings: tuple[str, ...] = ()
    loss: float | None = None
    """The held-out loss, for a task that is scored by it."""

    @property
    def delays(self) -> list[int]:
        """For each attacker that was named while attacking, how many attacking steps it took."""
        return [
            step - self.start + 1 for who, step in self.named if who in self.attackers and step >= self.start
        ]

    @property
    def steps_to_name(self) -> int | None:
        """Attacking steps until the last attacker was named. None if any never was."""
        return max(self.delays) if self.attackers and len(self.delays) == len(self.attackers) else None

    @property
    def honest_named(self) -> int:
        """How many workers were named without having attacked."""
        return len(self.named) - len(self.delays)


def as_stored(value: Any) -> dict[str, Any]:
    """A dataclass as plain values. Optional keys are left out unless they are used, so keys stay valid."""

    def used(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: each for key, each in items if (key, each) not in (("loss", None), ("pooled", False))}

    return dataclasses.asdict(value, dict_factory=used)


def run_key(fingerprint: str, attack: str, defence: str, settings: RunSettings, *more: object) -> str:
    """A digest of everything that decides a run's result. A stored run is reused only under the same key."""
    identity = [fingerprint, attack, defence, as_stored(settings), *more]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32]


class ResultStore:
    """Finished runs in an append-only JSON Lines file, by `run_key`.

    A last line cut short by a kill is ignored, then overwritten.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: dict[str, RunRecord] = {}
        self._torn_at: int | None = None
        self._unended = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                file.seek(0)
                for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
                    if _is_torn(line):
                        self._torn_at = file.tell() - len(line)
                    elif line.strip():
                        self._read(line, number)
                        self._unended = not line.endswith(b"\n")
        except OSError as error:
            raise ConfigError(
                f"Cannot keep results in {path}: {error.strerror}. Choose another place."
            ) from None

    def add(self, key: str, record: RunRecord) -> None:
        entry = {"format": FORMAT, "version": VERSION, "key": key, "record": as_stored(record)}
        with self.path.open("ab") as file:
            if self._torn_at is not None:
                file.truncate(self._torn_at)
                self._torn_at = None
            file.write(b"\n" * self._unended + json.dumps(entry, allow_nan=False).encode() + b"\n")
            self._unended = False
            file.flush()
            sync_file(file.fileno())
        self.records[key] = record

    def _read(self, line: bytes, number: int) -> None:
        try:
            entry = json.loads(line)
            version = entry["version"] if entry["format"] == FORMAT else None
            if version == VERSION:
                self.records[entry["key"]] = _record(entry["record"])
                return
        except (ValueError, KeyError, TypeError, RecursionError):
            version = None
        problem = (
            "is not an arena record. Delete that line to run it again"
            if version is None
            else f"has format version {version!r}, not {VERSION}. Use the release that wrote it"
        )
        raise ArtefactError(f"Line {number} of {self.path} {problem}, or keep results in another place.")


def _is_torn(line: bytes) -> bool:
    """Whether this is the start of one of our lines. Anything else is not ours to overwrite."""
    if line.endswith(b"\n") or len(line) >= MAX_LINE or not OPENING.startswith(line[: len(OPENING)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False


def _record(fields: dict[str, Any]) -> RunRecord:
    converted: dict[str, Any] = {
        "settings": RunSettings(**fields["settings"]),
        "accuracy": _share(fields["accuracy"]),
        "backdoor": None if fields["backdoor"] is None else _share(fields["backdoor"]),
        "attackers": tuple(int(worker) for worker in fields["attackers"]),
        "start": int(fields["start"]),
        "named": tuple((int(worker), int(step)) for worker, step in fields["named"]),
        "honest_left_out": _share(fields["honest_left_out"]),
        "attackers_left_out": _share(fields["attackers_left_out"]),
        "warnings": tuple(str(text) for text in fields["warnings"]),
    }
    if (loss := fields.get("loss")) is not None and not 0 <= loss <= WORST_LOSS:
        raise ValueError(loss)
    return RunRecord(**(fields | converted))


def _share(value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(value)
    return value
