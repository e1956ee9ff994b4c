"""`gradward arena`: run attacks against defences, simulated in one process."""

import contextlib
import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from gradward._base.errors import ArtefactError
from gradward._base.files import write_atomically
from gradward._cli.options import DataDir, Json, Seed, check_out, option
from gradward._cli.output import SIGNALLED, console, print_json, say

ATTACKS = "scaling,sign_flip,nan,ipm,alie,min_max,mimic,label_flip,backdoor"
DEFENCES = "median,krum,momentum+nnm+trimmed_mean,auto"
# With a topology: these run in groups of any size.
SMALL_DEFENCES = "median,auto"
_RUNS, _SUMMARY, _HEAT_MAP = "runs.jsonl", "summary.json", "heat-map.svg"


def arena(
    task: Annotated[
        str, option("NAME", "digits, fashion-mnist, language, or your own as module:function.")
    ] = "digits",
    attack: Annotated[
        list[str] | None,
        option("NAME,...", f"Which attacks, or all.  [default: {ATTACKS.replace(',', ', ')}]"),
    ] = None,
    defence: Annotated[
        list[str] | None,
        option(
            "RULE,...",
            f"Rules to set beside the plain mean.  [default: {DEFENCES.replace(',', ', ')}]",
            "--defence",
            "--rule",
        ),
    ] = None,
    topology: Annotated[
        list[str] | None,
        option("NAME,...", "flat, hierarchical, tree or gossip. Each defence runs on each.  [default: flat]"),
    ] = None,
    workers: Annotated[int, option("N", "Simulated workers.")] = 16,
    attackers: Annotated[int | None, option("N", "How many attack. By default, about a fifth.")] = None,
    f: Annotated[
        int | None, option("N", "What rules that need f are told. By default, --attackers.", "--f")
    ] = None,
    steps: Annotated[int, option("N", "Training steps in each run.")] = 300,
    batch: Annotated[
        int | None, option("N", "Samples for each worker at each step.  [default: 32; 10 for language]")
    ] = None,
    dirichlet: Annotated[
        float | None, option("ALPHA", "Give workers unequal classes: 0.5 is skewed, 0.1 extreme.")
    ] = None,
    iid: Annotated[
        bool | None, typer.Option("--iid/--no-iid", help="What the guard is told. By default, the truth.")
    ] = None,
    seeds: Annotated[int, option("N", "How many seeds to average over, from --seed on.")] = 1,
    seed: Seed = 0,
    data_dir: DataDir = None,
    out: Annotated[
        Path | None, option("FOLDER", "A folder for the results and the heat map. Give it again to resume.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run attacks against defences, simulated in one process.

    Shows final accuracy or loss, backdoor success, steps to name the attackers, and honest workers named.
    """
    if out is not None:
        check_out(out, _RUNS, _SUMMARY, _HEAT_MAP)
    from gradward._sim import (
        FLAT,
        ResultStore,
        RunSettings,
        default_batch,
        heat_map,
        load_task,
        plan_experiment,
        run_experiment,
        show_summary,
    )

    settings = RunSettings(
        workers=workers,
        attackers=max(1, workers // 5) if attackers is None else attackers,
        steps=steps,
        batch=default_batch(task) if batch is None else batch,
        dirichlet=dirichlet,
        iid=iid,
        seed=seed,
    )
    topologies = topology or [FLAT]
    defences = defence or [DEFENCES if topologies == [FLAT] else SMALL_DEFENCES]
    planned = plan_experiment(
        attack or [ATTACKS], defences, settings, seeds=seeds, f=f, topologies=topologies
    )
    try:
        # Whatever the user's task prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            loaded = load_task(task, data_dir)
            board = run_experiment(
                planned, loaded, ResultStore(out / _RUNS) if out else None, console(stderr=True)
            )
    except KeyboardInterrupt:
        say("Stopped. " + ("The same command resumes." if out else "With --out, finished runs are kept."))
        raise typer.Exit(SIGNALLED + signal.SIGINT) from None

    if as_json:
        print_json(board.document())
    else:
        show_summary(board, console())
    if out is None:
        say("Add --out FOLDER for a heat map, and to be able to resume.")
        return
    files = {
        _SUMMARY: json.dumps(board.document(), indent=2) + "\n",
        _HEAT_MAP: heat_map(board),
    }
    for name, text in files.items():
        try:
            write_atomically(out / name, text.encode())
        except OSError as error:
            raise ArtefactError(
                f"Cannot write {out / name}: {error.strerror}. Fix that and resume."
            ) from None
        say(f"Saved {out / name}")
