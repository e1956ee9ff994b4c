"""Findings that the project has accepted, each with its reason."""

import fnmatch
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gradward._base.errors import unknown
from gradward._base.text import printable
from gradward._deploy.posture.findings import KINDS, Finding, Place
from gradward._deploy.posture.survey import Survey, quoted
from gradward._deploy.posture.walk import Source, Unreadable

FILE = ".gradward-ignore"
_MARK = re.compile(r"gradward: *ignore\b *(?:\[([^\]]*)\])?(.*)", re.IGNORECASE)
_LINE = re.compile(r'(\S+)\s*(?:"([^"]*)"|(\S*))(.*)')
# Whoever can change the code can add a suppression too.
_NEVER = "manifest-mismatch"


@dataclass(frozen=True)
class Suppression:
    ids: tuple[str, ...]
    reason: str
    place: Place
    line: int | None = None  # For a comment: the line that it is about.
    files: str | None = None


def sift(survey: Survey) -> list[tuple[Finding, Suppression | None]]:
    """Every finding once, with what suppresses it."""
    general = [each for each in _listed(survey) if _sound(survey, each)]
    inline: dict[tuple[str | None, int | None], list[Suppression]] = {}
    for each in _inline(survey):
        if _sound(survey, each):
            inline.setdefault((each.place.file, each.line), []).append(each)

    def excuse(finding: Finding) -> Suppression | None:
        file, first = finding.place.file, finding.place.line or 0
        lines = range(first, (finding.place.last or first) + 1)
        near = (each for line in lines for each in inline.get((file, line), ()))
        return next((each for each in (*near, *general) if _covers(each, finding)), None)

    return [(finding, excuse(finding)) for finding in dict.fromkeys(survey.findings)]


def _covers(suppression: Suppression, finding: Finding) -> bool:
    if finding.id == _NEVER or not {finding.id, "*"} & {*suppression.ids}:
        return False
    pattern = (suppression.files or "*").removeprefix("./").rstrip("/")
    return any(fnmatch.fnmatchcase(finding.place.file or "", each) for each in (pattern, f"{pattern}/*"))


def _sound(survey: Survey, suppression: Suppression) -> bool:
    wrong = [name for name in suppression.ids if name not in KINDS and (name != "*" or not suppression.files)]
    if not suppression.ids:
        why = "It names no finding."
    elif wrong:
        why = str(unknown("finding", quoted(wrong[0]), KINDS)).partition(" Choose from")[0]
    elif _NEVER in suppression.ids:
        why = f"{_NEVER} cannot be suppressed."
    elif not re.search(r"\w", suppression.reason):
        why = "It gives no reason."
    else:
        return True
    survey.add("bad-suppression", "low", suppression.place, f"This suppression is not honoured. {why}")
    return False


def _inline(survey: Survey) -> Iterator[Suppression]:
    for file, comments in survey.comments.items():
        about: dict[int, int] = {}  # Comments on lines of their own are about the next other line.
        for line, text, alone in reversed(comments):
            about[line] = about.get(line + 1, line + 1) if alone else line
            if found := _MARK.search(text):
                ids = tuple((found[1] or "").lower().replace(",", " ").split())
                yield Suppression(ids, _reason(found[2]), Place(file, line), about[line])


def _listed(survey: Survey) -> Iterator[Suppression]:
    if not os.path.lexists(path := survey.root / FILE):
        return
    try:
        lines = Source(path, FILE, "suppressions").text().split("\n")
    except Unreadable as why:
        survey.unreadable(FILE, str(why))
        return
    for number, line in enumerate(lines, 1):
        if (found := _LINE.match(line.strip())) and not line.lstrip().startswith("#"):
            ids, files = tuple(found[1].lower().split(",")), found[2] or found[3] or ""
            yield Suppression(ids, _reason(found[4]), Place(FILE, number), files=files)


def _reason(text: str) -> str:
    return printable(text.strip(" \t#:-\u2013\u2014")[:500])
