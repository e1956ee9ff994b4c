"""Checks `replay` and `redundancy`, under which ranks compute each other's gradients, and builds them."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from gradward._core.guard.settings import Settings
from gradward._core.replay.settings import default_tolerance
from gradward._distributed.handshake import Handshake
from gradward._distributed.modes.seeding import repeat_problems
from gradward._distributed.modes.voting.engine import VotingEngine
from gradward._distributed.modes.voting.groups import members_of


def keyword_problems(replay: bool, voting: bool, verify: bool) -> Iterator[str]:
    if replay and voting:
        yield "replay and redundancy cannot go together: a vote already repeats every gradient. Choose one."
    if verify and (replay or voting):
        yield (
            f"verify=True cannot go with {'replay' if replay else 'redundancy'}, which compares gradients "
            "more finely than its sketches can confirm, so a rank that lies could frame another. Choose one."
        )


def job_problems(settings: Settings, model: object, n: int) -> Iterator[str]:
    for keyword in settings.checks:
        yield from repeat_problems(keyword, model)
    if "replay" in settings.checks and n < 3:
        yield f"replay needs 3 ranks or more, not {n}: of two that disagree, either may be the bad one."


def settled(settings: Settings, model: object) -> Settings:
    """With the tolerance that suits the model, where the user has given none."""
    usual = default_tolerance(model.parameters() if isinstance(model, nn.Module) else ())
    checks = {
        name: {**terms, "tolerance": usual} if terms["tolerance"] is None else terms
        for name, terms in settings.checks.items()
    }
    return replace(settings, checks=checks)


def voting_engine(
    settings: Settings, sizes: dict[str, int], handshake: Handshake, rank: int, device: torch.device
) -> VotingEngine:
    members = members_of(len(handshake.workers), len(settings.workers))
    # Two hosts may have other processors than their names for the hardware tell.
    arithmetic = [
        (seat.host, hardware) if device.type == "cpu" else None
        for seat, hardware in zip(handshake.seats, handshake.hardware, strict=True)
    ]
    return VotingEngine(settings, handshake.workers, members, sizes, rank, handshake.seats, arithmetic)
