"""Suppresses the findings that a project accepts, in `# gradward: ignore` comments or .gradward-ignore."""

import fnmatch
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradward._base.errors import unknown
from gradward._base.text import printable
from gradward._deploy.checker.context import CheckContext, shortened
from gradward._deploy.checker.findings import KINDS, Finding, Location
from gradward._deploy.checker.sources import SourceFile, UnreadableError

FILE = ".gradward-ignore"
_MARK = re.compile(r"gradward: *ignore\b *(?:\[([^\]]*)\])?(.*)", re.IGNORECASE)
_LINE = re.compile(r'(\S+)\s*(?:"([^"]*)"|(\S*))(.*)')
# Whoever can change the code can add a suppression too.
_UNSUPPRESSIBLE = "manifest-mismatch"


@dataclass(frozen=True)
class Suppression:
    """One instruction to ignore findings: a comment about a `line`, or an entry for some `files`."""

    ids: tuple[str, ...]
    reason: str
    location: Location
    line: int | None = None  # For a comment: the line that it is about.
    files: str | None = None


def apply_suppressions(context: CheckContext) -> list[tuple[Finding, Suppression | None]]:
    """Every distinct finding, with the suppression that covers it if there is one."""
    general = [each for each in _from_ignore_file(context) if _validate(context, each)]
    inline: dict[tuple[str | None, int | None], list[Suppression]] = {}
    for each in _from_comments(context):
        if _validate(context, each):
            inline.setdefault((each.location.file, each.line), []).append(each)

    def suppression_of(finding: Finding) -> Suppression | None:
        file, first = finding.location.file, finding.location.line or 0
        lines = range(first, (finding.location.last or first) + 1)
        near = (each for line in lines for each in inline.get((file, line), ()))
        return next((each for each in (*near, *general) if _covers(each, finding)), None)

    return [(finding, suppression_of(finding)) for finding in dict.fromkeys(context.findings)]


def _covers(suppression: Suppression, finding: Finding) -> bool:
    if finding.id == _UNSUPPRESSIBLE or not {finding.id, "*"} & {*suppression.ids}:
        return False
    pattern = (suppression.files or "*").removeprefix("./").rstrip("/")
    return any(fnmatch.fnmatchcase(finding.location.file or "", each) for each in (pattern, f"{pattern}/*"))


def _validate(context: CheckContext, suppression: Suppression) -> bool:
    wrong = [name for name in suppression.ids if name not in KINDS and (name != "*" or not suppression.files)]
    if not suppression.ids:
        why = "It names no finding."
    elif wrong:
        why = str(unknown("finding", shortened(wrong[0]), KINDS)).partition(" Choose from")[0]
    elif _UNSUPPRESSIBLE in suppression.ids:
        why = f"{_UNSUPPRESSIBLE} cannot be suppressed."
    elif not re.search(r"\w", suppression.reason):
        why = "It gives no reason."
    else:
        return True
    context.add("bad-suppression", "low", suppression.location, f"This suppression is not honoured. {why}")
    return False


def _from_comments(context: CheckContext) -> Iterator[Suppression]:
    for file, comments in context.comments.items():
        about: dict[int, int] = {}  # Comments on lines of their own are about the next other line.
        for line, text, alone in reversed(comments):
            about[line] = about.get(line + 1, line + 1) if alone else line
            if found := _MARK.search(text):
                ids = tuple((found[1] or "").lower().replace(",", " ").split())
                yield Suppression(ids, _reason(found[2]), Location(file, line), about[line])


def _from_ignore_file(context: CheckContext) -> Iterator[Suppression]:
    if not os.path.lexists(path := context.root / FILE):
        return
    try:
        lines = SourceFile(path, FILE, "suppressions").text().split("\n")
    except UnreadableError as why:
        context.unreadable(FILE, str(why))
        return
    for number, line in enumerate(lines, 1):
        if (found := _LINE.match(line.strip())) and not line.lstrip().startswith("#"):
            ids, files = tuple(found[1].lower().split(",")), found[2] or found[3] or ""
            yield Suppression(ids, _reason(found[4]), Location(FILE, number), files=files)


def _reason(text: str) -> str:
    return printable(text.strip(" \t#:-\u2013\u2014")[:500])
