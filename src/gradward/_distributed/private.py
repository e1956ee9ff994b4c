"""A DDP job whose ranks have called `make_private`: what it cannot go with, and where all of them stop."""

import json
from collections.abc import Iterator
from typing import Any

from gradward._base.errors import ConfigError, GradwardError
from gradward._base.text import listed
from gradward._core.guard.budgets import Budgets
from gradward._core.guard.settings import Settings
from gradward._core.privacy import PrivacyAccount
from gradward._distributed.exchange import Exchange
from gradward._distributed.handshake import Handshake, shortened

TOPOLOGY = (
    "make_private() cannot go with a topology, whose ranks agree on no last step and report no epsilon. "
    "Leave the topology out."
)
_NOTE_BYTES, _ERROR_BYTES = 1536, 1024


def problems(settings: Settings) -> Iterator[str]:
    for keyword in settings.checks:
        yield (
            f"{keyword} cannot go with make_private(): another rank would need this one's samples and its "
            "noise to compute the same gradient, and those are the secrets. Choose one."
        )


def agree(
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
        problem = shortened(str(error), _ERROR_BYTES)
    notes: list[Any] = [{"problem": problem, "left": account.steps_left, **account.claim()}]
    if exchange is not None:
        mine = json.dumps(notes[0]).encode().ljust(_NOTE_BYTES)
        notes = [json.loads(each) for each in exchange.all_gather_bytes(mine)]
    budgets = Budgets()
    for worker, note in zip(handshake.workers, notes, strict=True):
        if note["problem"]:
            raise ConfigError(f"On rank {worker}: {note['problem']}")
        budgets.hear(worker, note)
    if (
        settings is not None
        and settings.iid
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
