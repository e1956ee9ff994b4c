"""Which ranks keep an audit log and send alerts: several, since any one may be the intruder."""

import json
from collections.abc import Sequence

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.events import Event, announce
from gradward._core.guard.base import open_recorder
from gradward._core.guard.engine import Engine
from gradward._core.guard.monitor import Monitor
from gradward._core.guard.outputs import Outputs
from gradward._core.guard.roster import Seat
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake, shortened
from gradward._evidence.audit import WriterIdentity, log_name
from gradward._evidence.live import RankInfo

# Enough for a majority. A log on every rank would grow with the square of their number.
_KEEPERS = 3
_ERROR_BYTES = 1024


def choose(seats: Sequence[Seat]) -> list[int]:
    """Rank 0 and two more, on other hosts where there are any."""
    firsts: dict[str, int] = {}
    for rank, seat in enumerate(seats):
        firsts.setdefault(seat.host, rank)
    spread = [
        ranks[share * len(ranks) // _KEEPERS]
        for ranks in (list(firsts.values()), range(len(seats)))
        for share in range(_KEEPERS)
    ]
    return sorted(list(dict.fromkeys(spread))[:_KEEPERS])


def start_monitor(
    engine: Engine,
    outputs: Outputs,
    handshake: Handshake,
    exchange: Exchange | None,
    mode: str,
    gaps: list[str],
    topology: str,
) -> Monitor:
    """If a log or a listener cannot be opened on some rank, all raise."""
    if not handshake.tracked:
        return Monitor()
    rank, seats, chosen = engine.shard, handshake.seats, choose(handshake.seats)
    host = seats[rank].host
    first_here = all(seat.host != host for seat in seats[:rank])
    place = RankInfo(
        handshake.token,
        handshake.workers[rank],
        host,
        rank == 0,
        rank in chosen,
        first_here,
        outputs.run_name,
    )
    keepers = [WriterIdentity(log_name(handshake.workers[each]), handshake.keys[each]) for each in chosen]
    recorder, problem = None, ""
    try:
        shown = mode if mode in ("off", "verified") else "collective"
        recorder = open_recorder(engine, outputs, place, keepers, shown, gaps, topology=topology)
    except GradwardError as error:
        problem = str(error)
    if mode == "off":  # The way out must work whatever else is wrong.
        if problem:
            announce(Event("log_failed", 0, problem))
        return Monitor(recorder)
    problems = [problem]
    if exchange is not None:
        mine = json.dumps(shortened(problem, _ERROR_BYTES)).encode().ljust(_ERROR_BYTES)
        problems = [json.loads(each) for each in exchange.all_gather_bytes(mine)]
    if any(problems):
        if recorder is not None:
            recorder.close()
        raise ConfigError(
            next(f"On rank {w}: {text}" for w, text in zip(handshake.workers, problems, strict=True) if text)
        )
    return Monitor(recorder, tracks=True)
