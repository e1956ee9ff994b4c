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

from gradward._base.errors import ConfigError
from gradward._core.guard.outputs import Outputs
from gradward._core.guard.roster import Seat
from gradward._distributed.exchange import Exchange
from gradward._distributed.store_exchange import StoreExchange

MACHINE_VARIABLE = "GRADWARD_MACHINE"
_NOTE_BYTES, _TEXT_BYTES, _HOST_BYTES = 4096, 2400, 600


@dataclass(frozen=True)
class Handshake:
    """Each tuple is in the order of the group's ranks."""

    workers: tuple[int, ...]  # Their ranks in the whole job.
    seats: tuple[Seat, ...]
    hardware: tuple[str, ...]  # Equal where the same arithmetic gives the same bits.
    token: str  # Tells this run's keys in the store from an earlier run's.
    keys: tuple[str, ...]  # Those that sign the audit logs.
    tracked: bool  # Some rank has a log or a listener.


def meet(
    exchange: Exchange | None, device: torch.device, terms: dict[str, Any] | ConfigError, outputs: Outputs
) -> Handshake:
    """Ranks that differed in `terms` would later wait for each other for ever, so all raise now."""
    mine = {
        "terms": shortened(str(terms) if isinstance(terms, ConfigError) else json.dumps(terms), _TEXT_BYTES),
        "host": shortened(os.environ.get(MACHINE_VARIABLE, "").strip() or socket.gethostname(), _HOST_BYTES),
        "device": str(device),
        "hardware": _hardware(device),
        "token": secrets.token_hex(8),
        "key": outputs.key,
        "tracked": bool(outputs),
    }
    notes: list[Any] = [mine]
    if exchange is not None:
        # A rank that is off joins no collective, not even one that would tell it that the others are on.
        store = StoreExchange(exchange)
        off = isinstance(terms, dict) and terms["mode"] == "off"
        note = json.dumps(mine).encode().ljust(_NOTE_BYTES)
        channel = store if b"1" in store.all_gather_bytes(b"%d" % off) else exchange
        notes = [json.loads(each) for each in channel.all_gather_bytes(note)]
    if isinstance(terms, ConfigError):
        raise terms
    workers = _workers(exchange)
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
    return Handshake(workers, tuple(seats), hardware, notes[0]["token"], keys, any(tracked))


def _workers(exchange: Exchange | None) -> tuple[int, ...]:
    """From this rank's own knowledge, so that no other can pass itself off under another number."""
    if exchange is None:
        return (dist.get_rank() if dist.is_initialized() else 0,)
    try:
        return tuple(dist.get_process_group_ranks(exchange.group))
    except KeyError:  # The group was made by hand, and is part of no larger job.
        return tuple(range(exchange.size))


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.__version__} {torch.cuda.get_device_name(device)}"
    return f"{torch.__version__} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"


def shortened(text: str, most: int) -> str:
    """Cut to at most that many bytes of JSON."""
    while len(json.dumps(text)) > most:
        text = text[: len(text) * 3 // 4]
    return text
