"""`gradward demo`: train on real processes, of which some attack."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

from gradward._base.errors import ConfigError
from gradward._cli.options import DataDir, Json, Seed, check_out, option
from gradward._cli.output import SIGNALLED, console, print_json, say
from gradward._sim import RESULT_FILE, DemoPlan, default_attackers, default_workers, shape_of


def demo(
    topology: Annotated[
        str, option("NAME", "How the workers are joined: ddp, fsdp, server, hierarchical, tree or gossip.")
    ] = "ddp",
    workers: Annotated[
        int | None,
        option("N", "Processes that train, from 1 to 32. By default 7, or 9 with groups or gossip."),
    ] = None,
    attackers: Annotated[
        int | None,
        option("N", "How many attack: a minority. By default about a third, or 1 with groups or gossip."),
    ] = None,
    attack: Annotated[
        str, option("NAME", "Such as scaling, sign_flip, noise, nan, label_flip, ipm or alie.")
    ] = "scaling",
    rule: Annotated[str, option("RULE", "The defence, such as median or nnm+trimmed_mean.")] = "auto",
    f: Annotated[
        int | None,
        option("N", "Bad workers to withstand. For a rule that needs it, --attackers by default.", "--f"),
    ] = None,
    replay: Annotated[
        float | None, option("SHARE", "The share of gradients to recompute elsewhere, such as 0.1.")
    ] = None,
    epsilon: Annotated[
        float | None, option("BUDGET", "Each worker's privacy budget in all three runs, such as 8.")
    ] = None,
    secure_groups: Annotated[
        int | None,
        option("N", "On the server, mask gradients in groups of this size. With 3, ten workers train."),
    ] = None,
    dataset: Annotated[str, option("NAME", "digits (no download) or fashion-mnist.")] = "digits",
    data_dir: DataDir = None,
    steps: Annotated[int, option("N", "Training steps in each of the three runs.")] = 200,
    seed: Seed = 0,
    out: Annotated[
        Path | None, option("FOLDER", "A folder for result.json, the audit log and report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Watch real processes train while some attack.

    Trains three times on this machine: clean, attacked with no defence, and attacked with gradward.protect.
    """
    if not hasattr(os, "killpg"):
        raise ConfigError(
            "The demo needs Linux or macOS, to end its processes as a group. On Windows, run it under WSL, "
            "or try `gradward arena`."
        )
    if workers is None:
        workers = default_workers(topology, secure_groups)
    if attackers is None:
        rows = workers // max(secure_groups or 1, 1)
        attackers = min(default_attackers(rows), 1 if shape_of(topology) else workers)
    plan = DemoPlan(
        topology=topology,
        workers=workers,
        attackers=attackers,
        attack=attack,
        rule=rule,
        f=f,
        dataset=dataset,
        data_dir=None if data_dir is None else str(data_dir),
        steps=steps,
        seed=seed,
        out=None if out is None else os.path.abspath(out),
        replay=replay,
        epsilon=epsilon,
        secure_groups=secure_groups,
    )
    if out is not None:
        check_out(out, RESULT_FILE, "report.html")
    # There is nothing to tidy yet, and a KeyboardInterrupt inside torch's import can be swallowed or abort.
    with _on_signal(_exit_at_once):
        from gradward._sim import (
            DemoStopped,
            check_plan,
            demo_introduction,
            demo_progress,
            run_demo,
            show_demo_result,
        )

        plan = check_plan(plan)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)

    received: list[int] = []
    # Signals are only noted, so that a second Ctrl-C cannot break into the clearing up after the first.
    with _on_signal(received.append):
        say(demo_introduction(plan))
        try:
            with demo_progress(plan, console(stderr=True)) as show:
                found = run_demo(plan, watch=show, should_stop=lambda: bool(received))
        except DemoStopped:
            say("Stopped. All workers have ended.")
            _exit_at_once(received[0])

    if as_json:
        print_json(found.document())
    else:
        show_demo_result(found, console())
    if out is not None:
        from gradward._evidence import write_report

        say(f"Saved {found.save(out)}")
        logs = out / "rank-0" if plan.shape == "gossip" else out  # There, each rank keeps its own.
        say(f"Saved {write_report(logs, out / 'report.html').path}")


def _exit_at_once(signal_number: int) -> NoReturn:
    """Skips Python's own shutdown, in which one more Ctrl-C would print a traceback."""
    os._exit(SIGNALLED + signal_number)


@contextlib.contextmanager
def _on_signal(action: Callable[[int], object]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda caught, _: action(caught)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
