"""The arena in a terminal."""

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from gradward._distributed.modes.topology.tolerance import in_words
from gradward._sim.arena.record import Record
from gradward._sim.arena.scoreboard import WINNING_BACKDOOR, WINNING_LOSS, Panel, Scoreboard
from gradward._sim.arena.store import Store
from gradward._sim.arena.task import Task
from gradward._sim.arena.tournament import Tournament

# Wide enough for any table to be measured without being squeezed.
UNLIMITED = 10_000


def play(tournament: Tournament, task: Task, store: Store | None, log: Console) -> Scoreboard:
    """Play the runs that are not stored, with a line for each and, on a terminal, a bar."""
    records = {bout: tournament.stored(task, bout, store) for bout in tournament.bouts()}
    waiting = [bout for bout, record in records.items() if record is None]
    if store and len(waiting) < len(records):
        log.print(
            f"Resuming: {len(records) - len(waiting)} of {len(records)} runs are in {store.path}.",
            soft_wrap=True,
        )
    steps = tournament.settings.steps
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=log, transient=True, disable=not log.is_terminal) as progress:
        bar = progress.add_task("", total=len(waiting) * steps)
        for done, bout in enumerate(waiting):
            progress.update(bar, description=str(bout), completed=done * steps)
            records[bout] = record = tournament.play(task, bout, store, lambda: progress.advance(bar))
            log.print(f"{done + 1}/{len(waiting)} {bout}: {_outcome(record)}", soft_wrap=True)
    return Scoreboard(tournament, [record for record in records.values() if record])


def show(board: Scoreboard, console: Console) -> None:
    """The tables, then in words which attacks beat which defence."""
    console.print(board.heading(), soft_wrap=True)
    for panel in board.panels():
        console.print(f"\n{panel.title}", style="bold")
        if len({entry.text for entries in panel.rows.values() for entry in entries}) == 1:
            console.print(f"{next(iter(panel.rows.values()))[0].text}, in every case")
            continue
        table = _table(panel, board.tournament.defences)
        # A narrow terminal may wrap the lines, but rich must not drop digits to fit them.
        table.width = console.measure(table, options=console.options.update_width(UNLIMITED)).maximum
        console.print(table, crop=False)
    console.print(
        f"\n* The defence lost: accuracy fell {100 * WINNING_LOSS:g} points or more below the clean mean's, "
        f"backdoor success rose {100 * WINNING_BACKDOOR:g} or more above it, or an honest worker was named.\n"
    )
    for defence in board.tournament.defences if len(board.tournament.attacks) > 1 else ():
        winners = [a for a in board.tournament.attacks if board.attack_wins(board.cells[a, defence])]
        console.print(
            f"{defence} is beaten by: {', '.join(winners) or 'none of these attacks'}", soft_wrap=True
        )
    for defence, report in board.tournament.tolerances().items():
        console.print(f"{defence}: {in_words(report)}", soft_wrap=True)
    if early := sum(record.ended is not None for record in board.records):
        console.print(f"Runs that diverged or were stopped early: {early}. A diverged model scores 0.")
    for warning in dict.fromkeys(text for record in board.records for text in record.warnings):
        console.print(f"Warning: {warning}", soft_wrap=True)


def _table(panel: Panel, defences: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("attack")
    for defence in defences:
        table.add_column(Text(defence.replace("+", "+\n").replace("@", "\n@")), justify="right")
    for attack, entries in panel.rows.items():
        cells = (Text(f"*{e.text}", "bold red") if e.lost else Text(e.text) for e in entries)
        table.add_row(Text(attack), *cells)
    return table


def _outcome(record: Record) -> str:
    parts = [f"accuracy {record.accuracy:.1%}"]
    if record.attackers and record.backdoor is not None:
        parts.append(f"backdoor {record.backdoor:.1%}")
    if record.named:
        parts.append(f"named {len(record.delays)} bad and {record.honest_named} honest")
    return ", ".join([*parts, record.ended] if record.ended else parts)
