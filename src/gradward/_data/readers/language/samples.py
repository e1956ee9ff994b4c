"""A sample of language data, and how turns, templates and preference pairs become one."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gradward._data.characters import hidden_character
from gradward._data.readers.cells import chat_strings, is_list

CALLS = ("tool_calls", "function_call")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")

PROMPT, ANSWER, SYSTEM, CALL = range(4)
_ROLES = dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "response", "answer"), ANSWER)
_ROLES |= dict.fromkeys(("chatbot", "agent"), ANSWER)
_ROLES |= dict.fromkeys(("system", "developer"), SYSTEM) | dict.fromkeys(_CALL_PARTS, CALL)
_USUAL_ROLES = _ROLES | {"user": PROMPT, "human": PROMPT}
_ASKERS = {"user", "human", "prompter", "customer"}
_TOOLS = {"tool", "function", "observation", "ipython", "function_response", "tool_response"}
# A chat that a template has already made into one text.
_RENDERED = re.compile(
    r"\s{0,4}(?:Below is an instruction|### (?:Ins|Human|User|System|Question)|(?:Human|USER|User):"
    r"|\[INST\]|<(?:\||s>|bos>|start_of_turn>))"
)
_TURN = re.compile(
    r"(?=[#\nHUA<\[])(?:"  # How marks begin. To look for that first is faster.
    r"### ?(Instruction|Input|Question|Human|User|System|Response|Answer|Assistant):"
    r"|(?:^|\n)(Human|User|Assistant):|\b(USER|ASSISTANT):"
    r"|(?:<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>)(\w+)(?:<\|end_header_id\|>)?"
    r"|<\|(system|user|assistant)\|>|\[(/?INST)\])"
)
_MAX_PREAMBLE = 1000  # Characters of a system prompt without a mark, as in Vicuna's template.
_END_OF_TURN = re.compile(r"<\|(?:im_end|eot_id|end|endoftext)\|>|<end_of_turn>|</?s>")


class Sample(NamedTuple):
    """What a model would be trained on. A document is all `answer`."""

    answer: str
    prompt: str = ""  # With tools' results.
    system: str = ""  # With tools' definitions.
    calls: str = ""
    rejected: str | None = None  # Of a preference pair, whose chosen side is the `answer`.
    media: str = ""  # A digest of the pictures or recordings beside the text.
    document: str = ""  # A `text` among other fields, which is in the parts above and is also tested alone.

    def text(self) -> str:
        return "\n".join(filter(None, (self.system, self.prompt, self.answer, self.calls, self.rejected)))

    def digest(self) -> bytes:
        """Identifies the content, in whichever format and place it is stored."""
        parts = (
            self.answer,
            self.prompt,
            self.system,
            self.calls,
            self.rejected or "",
            *filter(None, [self.media]),
        )
        return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).digest()[:8]


def alternating_turns(value: Any) -> list[Any] | None:
    """The turns of a list of strings, of which the user says the first."""
    if not (is_list(value) and len(value) > 1 and all(type(each) is str for each in value)):
        return None
    sides = itertools.cycle(("user", "assistant"))
    return [{"role": next(sides), "content": text} for text in value]


def is_rendered(text: str) -> bool:
    return bool(_RENDERED.match(text)) or (text.find("USER:", 0, _MAX_PREAMBLE) >= 0 and "ASSISTANT:" in text)


def from_text(text: str) -> Sample:
    if is_rendered(text) and (found := from_turns(_unrender(text), [], [])).answer:
        return found if found.prompt else Sample(text)
    return Sample(text)


def _unrender(text: str) -> list[dict[str, str]]:
    marks = list(_TURN.finditer(text))
    turns = [{"role": "system", "content": text[: marks[0].start()] if marks else text}]
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(text)], strict=False):
        role = mark[mark.lastindex or 0].replace("/INST", "assistant")
        turns.append({"role": role, "content": text[mark.end() : end]})
    return [{**turn, "content": _END_OF_TURN.sub("", turn["content"]).strip()} for turn in turns]


def is_text(value: Any) -> bool:
    if is_list(value):
        return len(value) > 0 and isinstance(value[0], str | Mapping)
    return isinstance(value, str) or (isinstance(value, Mapping) and "bytes" not in value)


def text_of(value: Any) -> str:
    if type(value) is str:
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, int | float):
        return str(value) if value == value else ""  # NaN is how pandas leaves a cell empty.
    if isinstance(value, str) or value is None:
        return str(value or "")
    return "\n".join(chat_strings(_sorted(value), ""))


def _sorted(value: Any) -> Any:
    """With keys in order and without empty ones, since Arrow gives every record the keys of all."""
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    return [*map(_sorted, value)] if is_list(value) else value


def turns_of(value: Any) -> list[Any] | None:
    """The turns of a chat, which may be JSON in a string, or a list for each key."""
    if type(value) is list and value and type(value[0]) is dict:
        return value
    if isinstance(value, str):
        if not value.startswith("[{"):
            return None
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    elif isinstance(value, Mapping):
        if len(value) > 1 and all(map(is_list, value.values())):
            value = [dict(zip(value, each, strict=False)) for each in zip(*value.values(), strict=False)]
        else:
            value = value.get("messages", [value])
    return list(value) if is_list(value) and len(value) and isinstance(value[0], Mapping) else None


def from_turns(turns: Sequence[Any], system: list[str], prompts: list[str], usual: int = PROMPT) -> Sample:
    parts: tuple[list[str], ...] = ([*prompts], [], [*system], [])
    for turn in turns:
        if type(turn) is dict and len(turn) == 2:  # The usual turn, without the cost of the general case.
            role, text = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
            if type(text) is str and type(role) is str and role in _USUAL_ROLES:
                parts[_USUAL_ROLES[role]].append(text)
                continue
        for part, text in _parts(turn, usual):
            if text:
                parts[part].append(text)
    prompt, answer, system_text, calls = map("\n".join, parts)
    if not (answer or calls) and (renamed := _with_an_assistant(turns)):
        return from_turns(renamed, system, prompts, usual)
    return Sample(answer, prompt, system_text, calls)


def _with_an_assistant(turns: Sequence[Any]) -> list[Any] | None:
    """In a chat without answers, whoever speaks beside a user and the tools is the assistant."""
    roles = [str(role_of(turn) or "").lower() if isinstance(turn, Mapping) else "" for turn in turns]
    others = {*roles} - {"", *_ASKERS, *_TOOLS, *_ROLES}
    if not others or _ASKERS.isdisjoint(roles):
        return None
    return [
        {**turn, "role": "assistant", "name": role_of(turn)} if role in others else turn
        for turn, role in zip(turns, roles, strict=True)
    ]


def role_of(turn: Mapping[Any, Any]) -> Any:
    return turn.get("role") or turn.get("from") or turn.get("speaker")


def _parts(turn: Any, usual: int) -> Iterator[tuple[int, str]]:
    if not isinstance(turn, Mapping):
        yield usual, text_of(turn)
        return
    role = role_of(turn)
    part = _ROLES.get(role.lower(), PROMPT) if isinstance(role, str) else usual
    for key, value in sorted(turn.items(), key=lambda item: str(item[0])):
        if value is None:
            continue
        if key in CALLS:
            yield CALL, text_of(value)
        elif key in ("role", "from", "speaker", "id", "tool_call_id", "name", "type", "weight"):
            yield part, value if isinstance(value, str) and hidden_character(value) else ""
        elif is_list(value):
            for each in value:
                is_call = isinstance(each, Mapping) and each.get("type") in _CALL_PARTS
                yield CALL if is_call else part, text_of(each)
        elif key in ("content", "value") and isinstance(value, int | float):
            yield part, text_of(value)
        elif isinstance(value, str | Mapping):  # A turn without a role may have a key for each side.
            named = _ROLES.get(key, ANSWER if key == "output" else part) if role is None else part
            yield named, text_of(value if isinstance(value, str) else {key: value})


def from_preference(chosen: Any, rejected: Any, asked: Sequence[Any], system: list[str]) -> Sample:
    """Each side is an answer, or a whole chat whose last answer is the one that differs."""
    sides = []
    for side in (chosen, rejected):
        text = "" if (turns := turns_of(side)) else text_of(side)
        rendered = is_rendered(text)
        sides.append(turns or (_unrender(text) if rendered else [{"role": "assistant", "content": text}]))
    shared = 0
    while shared < min(map(len, sides)) - 1 and _sorted(sides[0][shared]) == _sorted(sides[1][shared]):
        shared += 1
    context = from_turns(sides[0][:shared], system, [])
    better, worse = (from_turns(side[shared:], [], [], ANSWER) for side in sides)
    given = [text for each in asked if (text := text_of(each)) and text not in context.prompt]
    prompt = "\n".join(filter(None, (*given, context.prompt, context.answer, better.prompt)))
    pair = Sample(better.answer, prompt, context.system, better.calls, worse.text())
    return pair if prompt else _with_implicit_prompt(pair)


def _with_implicit_prompt(pair: Sample) -> Sample:
    """The whole words with which both sides begin are the prompt, as in TRL."""
    rejected = pair.rejected or ""
    shared = "".join(
        a
        for a, _ in itertools.takewhile(
            lambda two: two[0] == two[1], zip(pair.answer, rejected, strict=False)
        )
    )
    cut = max(shared.rfind(" "), shared.rfind("\n")) + 1
    if not (cut or shared.isascii()):  # A script without spaces.
        cut = len(shared)
    return pair._replace(prompt=shared[:cut], answer=pair.answer[cut:], rejected=rejected[cut:])
