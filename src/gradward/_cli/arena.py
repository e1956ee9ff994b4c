"""`gradward arena`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from gradward._cli.output import console, print_json
from gradward._errors import ConfigError
from gradward._files import write_atomically

ATTACKS = "scaling,sign_flip,nan,ipm,alie,min_max,mimic,label_flip,backdoor"
DEFENCES = "median,krum,momentum+nnm+trimmed_mean,auto"
# With a topology: these run in groups of any size.
SMALL_DEFENCES = "median,auto"
_INTERRUPTED = 130


def arena(
    task: Annotated[
        str, typer.Option(help="digits, fashion-mnist, or your own as module:function.")
    ] = "digits",
    attack: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Repeat it, separate with commas, or say all.  [default: {ATTACKS.replace(',', ', ')}]"
        ),
    ] = None,
    defence: Annotated[
        list[str] | None,
        typer.Option(
            "--defence",
            "--rule",
            help=f"Rules to set beside the plain mean.  [default: {DEFENCES.replace(',', ', ')}]",
        ),
    ] = None,
    topology: Annotated[
        list[str] | None,
        typer.Option(help="flat, hierarchical, tree or gossip. Each defence runs on each.  [default: flat]"),
    ] = None,
    workers: Annotated[int, typer.Option(help="Simulated workers.")] = 16,
    attackers: Annotated[int | None, typer.Option(help="How many attack. By default, about a fifth.")] = None,
    f: Annotated[
        int | None, typer.Option("--f", help="What rules that need f are told. By default, --attackers.")
    ] = None,
    steps: Annotated[int, typer.Option(help="Training steps in each run.")] = 300,
    batch: Annotated[int, typer.Option(help="Samples for each worker at each step.")] = 32,
    dirichlet: Annotated[
        float | None, typer.Option(help="Give workers unequal classes: 0.5 is skewed, 0.1 extreme.")
    ] = None,
    iid: Annotated[
        bool | None, typer.Option("--iid/--no-iid", help="What the guard is told. By default, the truth.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to average over.")] = 1,
    seed: Annotated[int, typer.Option(help="The first seed.")] = 0,
    data_dir: Annotated[Path | None, typer.Option(help="A folder with Fashion-MNIST's IDX files.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the results and the heat map. Give it again to resume.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Run attacks against defences, simulated in one process.

    Shows final accuracy, backdoor success, steps to name the attackers, and honest workers named.
    """
    from gradward._arena import Settings, Store, display, heat_map, tournament, user_task

    settings = Settings(
        workers=workers,
        attackers=max(1, workers // 5) if attackers is None else attackers,
        steps=steps,
        batch=batch,
        dirichlet=dirichlet,
        iid=dirichlet is None if iid is None else iid,
        seed=seed,
    )
    topologies = topology or [tournament.FLAT]
    defences = defence or [DEFENCES if topologies == [tournament.FLAT] else SMALL_DEFENCES]
    planned = tournament.plan(
        attack or [ATTACKS], defences, settings, seeds=seeds, f=f, topologies=topologies
    )
    log = console(stderr=True)
    try:
        # Whatever the user's task prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            loaded = user_task.load_task(task, data_dir)
            board = display.play(planned, loaded, Store(out / "runs.jsonl") if out else None, log)
    except KeyboardInterrupt:
        log.print(
            "Stopped. " + ("The same command resumes." if out else "With --out, finished runs are kept.")
        )
        raise typer.Exit(_INTERRUPTED) from None

    if as_json:
        print_json(board.document())
    else:
        display.show(board, console())
    if out is None:
        log.print("Add --out FOLDER for a heat map, and to be able to resume.")
        return
    files = {
        "summary.json": json.dumps(board.document(), indent=2) + "\n",
        "heat-map.svg": heat_map.heat_map(board),
    }
    for name, text in files.items():
        try:
            write_atomically(out / name, text.encode())
        except OSError as error:
            raise ConfigError(f"Cannot write {out / name}: {error.strerror}. Fix that and resume.") from None
        log.print(f"Saved {out / name}", soft_wrap=True)
