"""`gradward demo`."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gradward._cli.output import console, print_json
from gradward._demo.plan import Plan, default_attackers, default_workers, shape_of

_SIGNALLED = 128  # plus the signal's number is the shell's exit code for it


def demo(
    topology: Annotated[
        str, typer.Option(help="How the workers are joined: ddp, fsdp, server, hierarchical, tree or gossip.")
    ] = "ddp",
    workers: Annotated[
        int | None,
        typer.Option(help="Processes that train, from 1 to 32. By default 7, or 9 with groups or gossip."),
    ] = None,
    attackers: Annotated[
        int | None,
        typer.Option(
            help="How many attack: a minority. By default about a third, or 1 with groups or gossip."
        ),
    ] = None,
    attack: Annotated[
        str, typer.Option(help="Such as scaling, sign_flip, noise, nan, label_flip, ipm or alie.")
    ] = "scaling",
    rule: Annotated[str, typer.Option(help="The defence, such as median or nnm+trimmed_mean.")] = "auto",
    f: Annotated[
        int | None,
        typer.Option(
            "--f", help="Bad workers to withstand. For a rule that needs it, --attackers by default."
        ),
    ] = None,
    replay: Annotated[
        float | None, typer.Option(help="The share of gradients to recompute elsewhere, such as 0.1.")
    ] = None,
    epsilon: Annotated[
        float | None, typer.Option(help="Each worker's privacy budget in all three runs, such as 8.")
    ] = None,
    secure_groups: Annotated[
        int | None,
        typer.Option(help="On the server, mask gradients in groups of this size. With 3, ten workers train."),
    ] = None,
    dataset: Annotated[str, typer.Option(help="digits (no download) or fashion-mnist.")] = "digits",
    data_dir: Annotated[Path | None, typer.Option(help="A folder with Fashion-MNIST's IDX files.")] = None,
    steps: Annotated[int, typer.Option(help="Training steps in each of the three runs.")] = 200,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the batches and the attack.")] = 0,
    out: Annotated[
        Path | None, typer.Option(help="A folder for result.json, the audit log and report.html.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Watch real processes train while some attack.

    Trains three times on this machine: clean, attacked with no defence, and attacked with gradward.protect.
    """
    if workers is None:
        workers = default_workers(topology, secure_groups)
    if attackers is None:
        rows = workers // max(secure_groups or 1, 1)
        attackers = min(default_attackers(rows), 1 if shape_of(topology) else workers)
    plan = Plan(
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
    # There is nothing to tidy yet, and a KeyboardInterrupt inside torch's import can be swallowed or abort.
    with _on_signal(_exit_at_once):
        from gradward._demo import display, preflight, result, supervisor

        plan = preflight.checked(plan)
    if out is not None:
        result.prepare_folder(out)

    log = console(stderr=True)
    received: list[int] = []
    # Signals are only noted, so that a second Ctrl-C cannot break into the clearing up after the first.
    with _on_signal(received.append):
        log.print(display.introduction(plan), soft_wrap=True)
        try:
            with display.progress(plan, log) as show:
                found = supervisor.run(plan, watch=show, should_stop=lambda: bool(received))
        except supervisor.Stopped:
            log.print("Stopped. All workers have ended.")
            _exit_at_once(received[0])

    if as_json:
        print_json(found.document())
    else:
        display.show_result(found, console())
    if out is not None:
        from gradward._report import write_report

        log.print(f"Saved {found.save(out)}", soft_wrap=True)
        logs = out / "rank-0" if plan.shape == "gossip" else out  # There, each rank keeps its own.
        log.print(f"Saved {write_report(logs, out / 'report.html').path}", soft_wrap=True)


def _exit_at_once(signal_number: int) -> NoReturn:
    """Skips Python's own shutdown, in which one more Ctrl-C would print a traceback."""
    os._exit(_SIGNALLED + signal_number)


@contextlib.contextmanager
def _on_signal(action: Callable[[int], object]) -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda caught, _: action(caught)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
