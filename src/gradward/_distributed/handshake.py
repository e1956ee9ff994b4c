"""What the ranks settle before the first step: settings, privacy budgets, and who writes a log."""

import json
import os
import secrets
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.text import listed
from gradward._core import Budgets, Outputs, Placement, PrivacyAccount, Settings
from gradward._distributed.exchange import Exchange, StoreExchange
from gradward._evidence import RankInfo

MACHINE_VARIABLE = "GRADWARD_MACHINE"
_NOTE_BYTES, _TEXT_BYTES, _HOST_BYTES, _CLAIM_BYTES, _ERROR_BYTES = 4096, 2400, 600, 1536, 1024
# Enough for a majority. A log on every rank would grow with the square of their number.
_LOG_WRITERS = 3


@dataclass(frozen=True)
class Handshake:
    """What all ranks know of each other. Each tuple is in the order of the group's ranks."""

    workers: tuple[int, ...]  # Their ranks in the whole job.
    placements: tuple[Placement, ...]
    hardware: tuple[str, ...]  # Equal where the same arithmetic gives the same bits.
    token: str  # Tells this run's keys in the store from an earlier run's.
    keys: tuple[str, ...]  # Those that sign the audit logs.
    tracked: bool  # Some rank has a log or a listener.

    def rank_info(self, rank: int, writes_log: bool, outputs: Outputs) -> RankInfo:
        host = self.placements[rank].host
        first_here = all(placement.host != host for placement in self.placements[:rank])
        return RankInfo(
            self.token, self.workers[rank], host, rank == 0, writes_log, first_here, outputs.run_name
        )

    def log_writers(self) -> list[int]:
        """Rank 0 and two more, on other hosts where there are any, since any one may be the intruder."""
        firsts: dict[str, int] = {}
        for rank, placement in enumerate(self.placements):
            firsts.setdefault(placement.host, rank)
        spread = [
            ranks[share * len(ranks) // _LOG_WRITERS]
            for ranks in (list(firsts.values()), range(len(self.placements)))
            for share in range(_LOG_WRITERS)
        ]
        return sorted(list(dict.fromkeys(spread))[:_LOG_WRITERS])

    def raise_first(self, exchange: Exchange | None, problem: str) -> None:
        """If any rank has a problem, all raise it."""
        problems = _all_gather_json(exchange, _shortened(problem, _ERROR_BYTES), _ERROR_BYTES)
        for worker, text in zip(self.workers, problems, strict=True):
            if text:
                raise ConfigError(f"On rank {worker}: {text}")


def shake_hands(
    exchange: Exchange | None, device: torch.device, terms: dict[str, Any] | ConfigError, outputs: Outputs
) -> Handshake:
    """Ranks that differed in `terms` would later wait for each other for ever, so all raise now."""
    mine = {
        "terms": _shortened(str(terms) if isinstance(terms, ConfigError) else json.dumps(terms), _TEXT_BYTES),
        "host": _shortened(os.environ.get(MACHINE_VARIABLE, "").strip() or socket.gethostname(), _HOST_BYTES),
        "device": str(device),
        "hardware": _hardware(device),
        "token": secrets.token_hex(8),
        "key": outputs.key,
        "tracked": bool(outputs),
    }
    channel, verifies = exchange, isinstance(terms, dict) and terms.get("verify")
    if exchange is not None:
        # A rank that is off joins no collective, not even one that would tell it that the others are on.
        store, off = StoreExchange(exchange), isinstance(terms, dict) and terms["mode"] == "off"
        # In verified mode no rank may relay another's note.
        wishes = store.all_gather_bytes(b"off" if off else b"direct" if verifies else b"any")
        channel, exchange.direct = store if b"off" in wishes else exchange, b"direct" in wishes
    notes = _all_gather_json(channel, mine, _NOTE_BYTES)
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
    placements = []
    for place in ((note["host"], note["device"]) for note in notes):
        placements.append(Placement(*place, taken[place]))
        taken[place] += 1
    hardware, keys, tracked = (tuple(note[name] for note in notes) for name in ("hardware", "key", "tracked"))
    return Handshake(workers, tuple(placements), hardware, notes[0]["token"], keys, any(tracked))


def agree_on_privacy(
    account: PrivacyAccount, exchange: Exchange | None, handshake: Handshake, settings: Settings | None
) -> Budgets:
    """Cut every rank's steps to the fewest that any has left, so that all loaders end at the same batch.

    Ledgers differ after a crash. Without `settings` the guard is off, and minds no unequal noise.
    """
    problem = ""
    try:
        if account.ledger is not None:
            account.ledger.check()  # By now all ranks have opened theirs.
    except GradwardError as error:
        problem = _shortened(str(error), _ERROR_BYTES)
    mine = {"problem": problem, "left": account.steps_left, **account.claim()}
    notes = _all_gather_json(exchange, mine, _CLAIM_BYTES)
    budgets = Budgets()
    for worker, note in zip(handshake.workers, notes, strict=True):
        if note["problem"]:
            raise ConfigError(f"On rank {worker}: {note['problem']}")
        budgets.record(worker, note)
    if (
        settings is not None
        and settings.iid is not False
        and len(notes) >= 3
        and (odd := budgets.unequal(handshake.workers))
    ):
        noises = listed([f"{handshake.workers[at]} ({notes[at]['noise']:.3g})" for at in odd])
        raise ConfigError(
            f"The noise of rank {noises} is far from the others', so it could be named though honest. Give "
            "all ranks the same noise_multiplier, clip and batch size, or pass iid=False."
        )
    if not account.steps and (most := max(note["steps"] for note in notes)):
        account.warn(
            "behind",
            f"This rank's privacy ledger is empty, and another's counts {most:,} steps. The job ends with "
            "that rank's budget. If this rank's samples were trained on too, the epsilon that it reports is "
            "too low: start again with a copy of that ledger.",
        )
    account.limit(min(int(note["left"]) for note in notes), "Another rank has used up its own.")
    return budgets


def _all_gather_json(exchange: Exchange | None, mine: object, size: int) -> list[Any]:
    if exchange is None:
        return [mine]
    return [json.loads(each) for each in exchange.all_gather_bytes(json.dumps(mine).encode().ljust(size))]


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


def _shortened(text: str, most: int) -> str:
    """Cut to at most that many bytes of JSON."""
    while len(json.dumps(text)) > most:
        text = text[: len(text) * 3 // 4]
    return text
