"""The scoreboard as an SVG picture, which needs no plotting library."""

import textwrap
from xml.etree import ElementTree as xml

from gradward._sim.arena.scoreboard import Entry, Panel, Scoreboard

MARGIN, GAP, ROW, COLUMN, LINE = 20, 36, 24, 104, 15
# An upper bound on a letter's width in a 12-pixel monospaced font, so that labels fit without measuring them.
LETTER = 7.4
PALE, DEEP = (238, 244, 250), (165, 15, 21)
LEGEND = "The deeper the red, the worse for the defence. Bold with *: the defence lost."


def heat_map(board: Scoreboard) -> str:
    """The panels side by side in pairs, with attacks down and defences across."""
    panels, defences = board.panels(), board.tournament.defences
    labels = round(LETTER * max(map(len, board.tournament.attacks))) + 10
    panel_width = max(labels + COLUMN * len(defences), round(LETTER * max(len(p.title) for p in panels)))
    heads = [textwrap.wrap(name.replace("+", "+ "), int(COLUMN / LETTER) - 1) for name in defences]

    svg = xml.Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "monospace", "font-size": "12"}
    )
    xml.SubElement(svg, "title").text = _printable(board.heading())
    xml.SubElement(svg, "rect", width="100%", height="100%", fill="white")
    _text(svg, MARGIN, MARGIN + LINE, board.heading(), bold=True)
    _text(svg, MARGIN, MARGIN + 2 * LINE + 4, LEGEND)
    bottoms = [MARGIN + 2 * LINE] * 2
    for panel in panels:
        side = bottoms.index(min(bottoms))
        left = MARGIN + side * (panel_width + GAP)
        bottoms[side] = _panel(svg, panel, heads, left, bottoms[side] + GAP, labels)
    longest_line = round(LETTER * max(len(board.heading()), len(LEGEND)))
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
