"""The ranks introduce themselves, and make sure that they were all told the same."""

import json
import os
import secrets
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradward._collective.exchange import Exchange
from gradward._errors import ConfigError
from gradward._guard.outputs import Outputs
from gradward._guard.roster import Seat

MACHINE_VARIABLE = "GRADWARD_MACHINE"
_NOTE_BYTES, _TEXT_BYTES, _HOST_BYTES = 4096, 2400, 600


@dataclass(frozen=True)
class Meeting:
    """Each tuple is in the order of the group's ranks."""

    workers: tuple[int, ...]  # Their ranks in the whole job.
    seats: tuple[Seat, ...]
    hardware: tuple[str, ...]  # Equal where the same arithmetic gives the same bits.
    token: str  # Tells this run's keys in the store from an earlier run's.
    keys: tuple[str, ...]  # Those that sign the audit logs.
    tracked: bool  # Some rank has a log or a listener.


def meet(
    exchange: Exchange | None, device: torch.device, terms: dict[str, Any] | ConfigError, outputs: Outputs
) -> Meeting:
    """Ranks that differed in `terms` would later wait for each other for ever, so all raise now."""
    mine = {
        "terms": shortened(str(terms) if isinstance(terms, ConfigError) else json.dumps(terms), _TEXT_BYTES),
        "rank": dist.get_rank() if dist.is_initialized() else 0,
        "host": shortened(os.environ.get(MACHINE_VARIABLE, "").strip() or socket.gethostname(), _HOST_BYTES),
        "device": str(device),
        "hardware": _hardware(device),
        "token": secrets.token_hex(8),
        "key": outputs.key,
        "tracked": bool(outputs),
    }
    notes: list[Any] = [mine]
    if exchange is not None:
        notes = [
            json.loads(note)
            for note in exchange.everyones_bytes(json.dumps(mine).encode().ljust(_NOTE_BYTES))
        ]
    if isinstance(terms, ConfigError):
        raise terms
    ranks = tuple(note["rank"] for note in notes)
    workers = ranks if len(set(ranks)) == len(ranks) else tuple(range(len(ranks)))
    for worker, note in zip(workers, notes, strict=True):
        if note["terms"] != notes[0]["terms"]:
            raise ConfigError(
                f"Every rank must call protect() alike, with the same GRADWARD_MODE. Rank {workers[0]} has "
                f"{notes[0]['terms']} and rank {worker} has {note['terms']}."
            )
    taken: Counter[tuple[str, str]] = Counter()
    seats = []
    for place in ((note["host"], note["device"]) for note in notes):
        seats.append(Seat(*place, taken[place]))
        taken[place] += 1
    hardware, keys, tracked = (tuple(note[name] for note in notes) for name in ("hardware", "key", "tracked"))
    return Meeting(workers, tuple(seats), hardware, notes[0]["token"], keys, any(tracked))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.__version__} {torch.cuda.get_device_name(device)}"
    return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"


def shortened(text: str, most: int) -> str:
    """Cut to at most that many bytes of JSON."""
    while len(json.dumps(text)) > most:
        text = text[: len(text) * 3 // 4]
    return text
