"""Refuses what a trainer is configured to do, before it has wrapped a model or started a process."""

import os
from collections.abc import Iterable, Iterator, Sequence

from gradward._base.errors import ConfigError
from gradward._distributed.options import JobOptions, is_off
from gradward._distributed.refusals import refusal

MEGATRON = "Megatron is covered only in a loop of your own, with protect(chunks, optimizer)."


def launched() -> int:
    """The processes that the launcher started, whether or not the trainer knows of them."""
    size = os.environ.get("WORLD_SIZE", "")
    return int(size) if size.isdecimal() else 1


def apart_problems(known: int, fix: str) -> Iterator[str]:
    if known == 1 and launched() > 1:
        yield f"{launched()} processes were launched, but each would train alone, unprotected. {fix}"


def call_problems(optimizers: Sequence[object], protected: bool) -> Iterator[str]:
    if optimizers:
        yield "A trainer supplies its own optimizer. Call protect(trainer) without one."
    if protected:
        yield "This trainer is protected already. Call protect() once: it covers every later run."


def refuse(problems: Iterable[str], options: JobOptions, n: int) -> None:
    """Raise if there are any problems, counting those of the keywords."""
    if is_off():  # GRADWARD_MODE=off skips validation, so that it works on any job.
        return
    found = list(problems)
    try:
        options.check(launched() if n == 1 else n)
    except ConfigError as error:
        found.insert(0, str(error))
    if found:
        raise refusal(found)
