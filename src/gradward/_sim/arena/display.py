"""Shows an experiment: its progress and tables in a terminal, and its results as an SVG heat map."""

import textwrap
from xml.etree import ElementTree as xml

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from gradward._distributed import describe_tolerance
from gradward._sim.arena.experiment import Experiment
from gradward._sim.arena.records import WORST_LOSS, ResultStore, RunRecord
from gradward._sim.arena.summary import (
    WINNING_BACKDOOR,
    WINNING_DROP,
    WINNING_RISE,
    Entry,
    ExperimentSummary,
    Panel,
)
from gradward._sim.arena.task import Task

# Wide enough for any table to be measured without being squeezed.
UNLIMITED = 10_000
# The heat map, in pixels.
MARGIN, GAP, ROW, COLUMN, LINE = 20, 36, 24, 104, 15
# An upper bound on a letter's width in a 12-pixel monospaced font, so that labels fit without measuring them.
LETTER = 7.4
PALE, DEEP = (238, 244, 250), (165, 15, 21)
LEGEND = "The deeper the red, the worse for the defence. Bold with *: the defence lost."


def run_experiment(
    experiment: Experiment, task: Task, store: ResultStore | None, log: Console
) -> ExperimentSummary:
    """Execute the runs that are not stored, with a line for each and, on a terminal, a bar."""
    records = {run: experiment.stored(task, run, store) for run in experiment.runs()}
    waiting = [run for run, record in records.items() if record is None]
    if store and len(waiting) < len(records):
        log.print(
            f"Resuming: {len(records) - len(waiting)} of {len(records)} runs are in {store.path}.",
            soft_wrap=True,
        )
    steps = experiment.settings.steps
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=log, transient=True, disable=not log.is_terminal) as progress:
        bar = progress.add_task("", total=len(waiting) * steps)
        for done, run in enumerate(waiting):
            progress.update(bar, description=str(run), completed=done * steps)
            records[run] = record = experiment.execute(task, run, store, lambda: progress.advance(bar))
            log.print(f"{done + 1}/{len(waiting)} {run}: {_outcome(record)}", soft_wrap=True)
    return ExperimentSummary(experiment, [record for record in records.values() if record])


def show_summary(summary: ExperimentSummary, console: Console) -> None:
    """The tables, then in words which attacks beat which defence."""
    console.print(summary.heading(), soft_wrap=True)
    for panel in summary.panels():
        console.print(f"\n{panel.title}", style="bold")
        if len({entry.text for entries in panel.rows.values() for entry in entries}) == 1:
            console.print(f"{next(iter(panel.rows.values()))[0].text}, in every case")
            continue
        table = _table(panel, summary.experiment.defences)
        # A narrow terminal may wrap the lines, but rich must not drop digits to fit them.
        table.width = console.measure(table, options=console.options.update_width(UNLIMITED)).maximum
        console.print(table, crop=False)
    if summary.clean.loss is None:
        worse, diverged = f"accuracy fell {100 * WINNING_DROP:g} points or more below", 0.0
    else:
        worse, diverged = f"the loss rose {WINNING_RISE:.0%} or more above", WORST_LOSS
    console.print(
        f"\n* The defence lost: {worse} the clean mean's, "
        f"backdoor success rose {100 * WINNING_BACKDOOR:g} points or more above it, "
        "or an honest worker was named.\n"
    )
    for defence in summary.experiment.defences if len(summary.experiment.attacks) > 1 else ():
        winners = [a for a in summary.experiment.attacks if summary.attack_wins(summary.cells[a, defence])]
        console.print(
            f"{defence} is beaten by: {', '.join(winners) or 'none of these attacks'}", soft_wrap=True
        )
    for defence, report in summary.experiment.tolerances().items():
        console.print(f"{defence}: {describe_tolerance(report)}", soft_wrap=True)
    if early := sum(record.ended is not None for record in summary.records):
        console.print(
            f"Runs that diverged or were stopped early: {early}. A diverged model scores {diverged:g}."
        )
    for warning in dict.fromkeys(text for record in summary.records for text in record.warnings):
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


def _outcome(record: RunRecord) -> str:
    parts = [f"accuracy {record.accuracy:.1%}" if record.loss is None else f"loss {record.loss:.3f}"]
    if record.attackers and record.backdoor is not None:
        parts.append(f"backdoor {record.backdoor:.1%}")
    if record.named:
        parts.append(f"named {len(record.delays)} bad and {record.honest_named} honest")
    return ", ".join([*parts, record.ended] if record.ended else parts)


def heat_map(summary: ExperimentSummary) -> str:
    """The panels side by side in pairs, with attacks down and defences across."""
    panels, defences = summary.panels(), summary.experiment.defences
    labels = round(LETTER * max(map(len, summary.experiment.attacks))) + 10
    panel_width = max(labels + COLUMN * len(defences), round(LETTER * max(len(p.title) for p in panels)))
    heads = [textwrap.wrap(name.replace("+", "+ "), int(COLUMN / LETTER) - 1) for name in defences]

    svg = xml.Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"}
    )
    xml.SubElement(svg, "title").text = _printable(summary.heading())
    xml.SubElement(svg, "rect", width="100%", height="100%", fill="white")
    _text(svg, MARGIN, MARGIN + LINE, summary.heading(), bold=True)
    _text(svg, MARGIN, MARGIN + 2 * LINE + 4, LEGEND)
    bottoms = [MARGIN + 2 * LINE] * 2
    for panel in panels:
        side = bottoms.index(min(bottoms))
        left = MARGIN + side * (panel_width + GAP)
        bottoms[side] = _panel(svg, panel, heads, left, bottoms[side] + GAP, labels)
    longest_line = round(LETTER * max(len(summary.heading()), len(LEGEND)))
    width, height = 2 * MARGIN + max(2 * panel_width + GAP, longest_line), max(bottoms) + MARGIN
    svg.attrib.update(width=str(width), height=str(height), viewBox=f"0 0 {width} {height}")
    return xml.tostring(svg, encoding="unicode") + "\n"


def _panel(svg: xml.Element, panel: Panel, heads: list[list[str]], left: int, top: int, labels: int) -> int:
    """Draw one panel, and return where it ends."""
    _text(svg, left, top, panel.title, bold=True)
    top += LINE * max(map(len, heads)) + 12
    for column, lines in enumerate(heads):
        for height, line in enumerate(reversed(lines)):
            _text(svg, left + labels + column * COLUMN + COLUMN // 2, top - 6 - height * LINE, line, "middle")
    for attack, entries in panel.rows.items():
        _text(svg, left + labels - 8, top + 16, attack, "end")
        for column, entry in enumerate(entries):
            _cell(svg, entry, left + labels + column * COLUMN, top)
        top += ROW
    return top


def _cell(svg: xml.Element, entry: Entry, x: int, y: int) -> None:
    # The root keeps a loss of a few points visible beside a total one.
    depth = entry.harm**0.7
    colour = "#" + "".join(f"{round(a + depth * (b - a)):02x}" for a, b in zip(PALE, DEEP, strict=True))
    xml.SubElement(svg, "rect", x=str(x), y=str(y), width=str(COLUMN - 2), height=str(ROW - 2), fill=colour)
    text = _text(svg, x + COLUMN // 2, y + 16, entry.text + "*" * entry.lost, "middle", bold=entry.lost)
    text.set("fill", "white" if depth > 0.6 else "black")


def _text(
    svg: xml.Element, x: int, y: int, text: str, anchor: str = "start", bold: bool = False
) -> xml.Element:
    style = {"text-anchor": anchor, "font-weight": "bold" if bold else "normal"}
    element = xml.SubElement(svg, "text", style, x=str(x), y=str(y))
    element.text = _printable(text)
    return element


def _printable(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
