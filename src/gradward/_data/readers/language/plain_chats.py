"""Finds the prompt and the answer in a text such as "Q: ... A: ...".

A page of questions or a transcript looks the same. So the text stays a document, and is tested as both.
"""

import re
from collections.abc import Iterable, Iterator

from gradward._data.readers.language.samples import Sample

_ASKS = (
    *("Q", "Question", "User", "Human", "Prompt", "Instruction", "Input", "Problem", "Query", "Customer"),
    *("Context", "Passage", "System", "问", "问题", "用户"),
)
_ANSWERS = (
    *("A", "Answer", "Assistant", "AI", "Bot", "Chatbot", "GPT", "ChatGPT", "Agent", "Response"),
    *("Output", "Completion", "Solution", "Reply", "答", "回答", "答案", "助手"),
)
_ANSWERING = {each.lower() for each in _ANSWERS}
_MAX_PREAMBLE, _MAX_MARK = 1000, 18
_WIDE_COLON = "\uff1a"


def _colon_after(names: Iterable[str]) -> re.Pattern[str]:
    """Every document is searched, and a pattern that starts at the colon is many times faster."""
    behind = (f"(?<={name}{end}:)" for name in names for end in ("", r"[>\]]", r"\*\*"))
    return re.compile(f":(?i:{'|'.join(behind)})")


_MAY_ASK, _MAY_END_A_MARK = _colon_after(_ASKS), _colon_after((*_ASKS, *_ANSWERS))
_NAMES = "|".join((*_ASKS, *_ANSWERS))
_NEW_WORD = r"(?:(?<![a-z0-9_])|(?=[^\0-\x7f]))"  # Chinese has no spaces.
_MARK = re.compile(rf"(?i){_NEW_WORD}(?:#+ ?|\*\*|[<\[])?({_NAMES})(?:\*\*|[>\]])?:(?:\*\*)?")
_HEADING = re.compile(rf"(?im)^#+ ?({_NAMES})[ \t\r]*$")
_SECOND_OPTION = re.compile(r"\sB:")


def _marks(text: str) -> Iterator[re.Match[str]]:
    done = 0
    for colon in _MAY_END_A_MARK.finditer(text):
        if mark := _MARK.search(text, max(done, colon.start() - _MAX_MARK), colon.end() + 2):
            done = mark.end()
            yield mark


def as_chat(text: str) -> Sample | None:
    """None unless the text asks near its start, and then answers. What comes before is the system prompt."""
    if text.startswith("#") and _HEADING.match(text):
        found: Iterator[re.Match[str]] = _HEADING.finditer(text)
    elif _MAY_ASK.search(text[:_MAX_PREAMBLE].replace(_WIDE_COLON, ":")):
        found = _marks(text.replace(_WIDE_COLON, ":"))
    else:
        return None
    marks = [(each, each[1]) for each in found]
    if marks and not (marks[0][1].islower() and _starts_a_line(marks[0][0])):  # As in "the question: why".
        marks = [(mark, name) for mark, name in marks if not name.islower()]
    first = next((at for at, (_, name) in enumerate(marks) if name.lower() not in _ANSWERING), len(marks))
    marks = marks[first:]
    answering = [name for _, name in marks if name.lower() in _ANSWERING]
    if not answering:
        return None
    # A turn may itself hold "Input:" or "Answer:", so only the names that began the chat end one.
    named = [name for name in answering if name != "A"]
    answerer = named[0] if named and _SECOND_OPTION.search(text) else answering[0]
    names = [name for _, name in marks]
    askers = {name for name in names[: names.index(answerer)] if name.lower() not in _ANSWERING}
    turns = [(mark, name == answerer) for mark, name in marks if name == answerer or name in askers]
    sides: tuple[list[str], list[str]] = ([], [])
    for (mark, answers), end in zip(turns, [*(mark.start() for mark, _ in turns[1:]), None], strict=True):
        sides[answers].append(text[mark.end() : end].strip())
    prompt, answer = ("\n".join(filter(None, side)) for side in sides)
    return Sample(answer, prompt, text[: turns[0][0].start()].strip()) if prompt and answer else None


def _starts_a_line(mark: re.Match[str]) -> bool:
    return mark.string[mark.start() - 1 : mark.start()] in ("", "\n")
