"""The demo's progress and its closing table. Consoles are given, and must not read markup."""

import contextlib
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from gradward._base.text import plural
from gradward._distributed import describe_tolerance
from gradward._sim.demo.messages import Message
from gradward._sim.demo.plan import DELTA, PHASES, TOPOLOGIES, DemoPlan, DemoResult, PhaseResult

_LINES_A_PHASE = 4


def demo_introduction(plan: DemoPlan) -> str:
    workers = f"{plural(plan.workers, 'worker')} on {plan.dataset}, {plan.steps} steps a run"
    if not plan.attackers:
        return f"{workers}. Nobody attacks."
    return f"{workers}. Attack {plan.attack} from {_ranks(list(plan.attacking_ranks))}."


@contextlib.contextmanager
def demo_progress(plan: DemoPlan, console: Console) -> Iterator[Callable[[Message], None]]:
    """Yields a function that shows a message: as bars on a terminal, and as a few lines in a log."""
    if not console.is_interactive:
        yield lambda message: _log(message, plan, console)
        return
    status = TextColumn("{task.fields[status]}", markup=False)
    with Progress("{task.description}", BarColumn(24), MofNCompleteColumn(), status, console=console) as bars:
        tasks = {phase: bars.add_task(phase, total=plan.steps, status="waiting") for phase in PHASES}

        def show(message: Message) -> None:
            if message["kind"] in ("step", "trained"):
                bars.update(tasks[message["phase"]], completed=message.get("done"), status=_status(message))

        yield show


def _log(message: Message, plan: DemoPlan, console: Console) -> None:
    if message["kind"] == "trained":
        console.print(f"{message['phase']:<10}  {_status(message)}")
    elif message["kind"] == "step" and message["done"] % max(1, plan.steps // _LINES_A_PHASE) == 0:
        console.print(f"{message['phase']:<10}  step {message['done']}/{plan.steps}, {_status(message)}")


def _status(message: Message) -> str:
    return (
        f"loss {message['loss']:.3g}" if message["kind"] == "step" else f"accuracy {message['accuracy']:.1%}"
    )


def show_demo_result(result: DemoResult, console: Console) -> None:
    plan, clean = result.plan, result.outcomes["clean"]
    attack = plan.attack if plan.attackers else "none"
    rule = plan.rule if plan.f is None else f"{plan.rule}, f={plan.f}"
    rule += f", {plan.topology}" if plan.shape else ""
    rule += f", replay {plan.replay:g}" if plan.replay else ""
    rule += f", masked groups of {plan.secure_groups}" if plan.secure_groups else ""
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Run", "Attack", "Defence"):
        table.add_column(heading, overflow="fold")
    for heading in ("Accuracy", "Points"):
        table.add_column(heading, justify="right", no_wrap=True)
    plain = f"none (plain {TOPOLOGIES.get(plan.topology, 'DDP')})"
    table.add_row("clean", "none", plain, f"{clean.accuracy:.1%}", "")
    for phase, defence in (("undefended", plain), ("defended", f"gradward ({rule})")):
        outcome = result.outcomes[phase]
        table.add_row(phase, attack, defence, f"{outcome.accuracy:.1%}", _change(outcome, clean))
    console.print(table)
    for line in _remarks(result):
        console.print(line, soft_wrap=True)


def _change(outcome: PhaseResult, clean: PhaseResult) -> str:
    return f"{100 * (outcome.accuracy - clean.accuracy):+.1f}"


def _remarks(result: DemoResult) -> Iterator[str]:
    for phase, outcome in result.outcomes.items():
        if outcome.diverged_at is not None:
            yield f"The {phase} run ended at step {outcome.diverged_at}: its weights were no longer finite."
    if result.spent:
        yield (
            f"All three runs were differentially private: no worker spent more than epsilon "
            f"{max(result.spent.values()):.3g} in a run, at delta {DELTA:g}."
        )
    attackers, named = set(result.plan.attacking_ranks), set(result.verdicts)
    yield f"Attacking: {_ranks(sorted(attackers))}. Named by the guard: {_ranks(sorted(named))}."
    for rank in sorted(named):
        yield f"  {result.verdicts[rank]}"
    if false_positives := sorted(named - attackers):
        yield f"Named though honest: {_ranks(false_positives)}."
    if result.withstood:
        yield describe_tolerance(result.withstood)
    for note in result.notes:
        yield f"Note: {note}"


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" if ranks else "nobody"
