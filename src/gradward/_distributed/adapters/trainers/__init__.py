"""The guard inside a trainer. Trainers are known by their classes' modules, so none is imported here."""

from typing import Any

from gradward._distributed import JobGuard, Request, protect_job
from gradward._distributed.adapters.trainers import accelerate, lightning, transformers
from gradward._distributed.adapters.trainers.attaching import package_of
from gradward._distributed.adapters.trainers.guard import TrainerGuard

__all__ = ["TrainerGuard", "protect_any"]


def protect_any(target: Any, optimizer: Any, request: Request) -> JobGuard | TrainerGuard:
    package = package_of(target, "Trainer")
    if package in lightning.CALLBACK_HOMES:
        return lightning.protect(target, optimizer, request, package)
    if package == "transformers":
        return transformers.protect(target, optimizer, request)
    if (state := accelerate.state_behind(optimizer)) is not None:
        return accelerate.protect(target, optimizer, request, state)
    return protect_job(target, optimizer, request)
