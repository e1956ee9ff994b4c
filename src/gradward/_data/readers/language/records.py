"""Turns a stored record into a sample whose system prompt, prompt, answer and tool calls stay apart."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradward._data.characters import hidden_character
from gradward._data.readers.cells import chat_strings, is_list
from gradward._data.readers.columns import LABEL_NAMES, normalise_name
from gradward._data.readers.language.media import media_digest

_CHATS = ("messages", "conversations", "conversation", "dialogue", "dialog", "chat", "turns", "contents")
_BARE_CHAT = "data"  # UltraChat's. So common a name is a chat only in a record without other text.
_SYSTEMS = ("system", "system_prompt", "system_message", "tools", "functions")
_PROMPTS = (
    *("history", "instruction", "instructions", "prompt", "question", "query", "problem", "user", "human"),
    *("input", "inputs", "input_text", "context"),
)
_ANSWERS = (
    *("output", "response", "completion", "answer", "answers", "assistant", "solution", "reply"),
    *("outputs", "target", "targets", "output_text", "target_text"),
)
_BESIDE_A_PROMPT = ("passage", "choices", "options")
_CHOICES = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
    ("response_j", "response_k"),
)
_DOCUMENTS = ("text", "content", "document", "raw_content", "code", "body", "article", "txt")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_(path|file|filename|name|url|id)s?|_?\d+)?")
_CALLS = ("tool_calls", "function_call")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")

_PROMPT, _ANSWER, _SYSTEM, _CALL = range(4)
_ROLES = dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai", "response", "answer"), _ANSWER)
_ROLES |= dict.fromkeys(("chatbot", "agent"), _ANSWER)
_ROLES |= dict.fromkeys(("system", "developer"), _SYSTEM) | dict.fromkeys(_CALL_PARTS, _CALL)
_USUAL_ROLES = _ROLES | {"user": _PROMPT, "human": _PROMPT}
_ASKERS = {"user", "human", "prompter", "customer"}
_TOOLS = {"tool", "function", "observation", "ipython", "function_response", "tool_response"}
# A chat that a template has already made into one text.
_RENDERED = re.compile(
    r"\s{0,4}(?:Below is an instruction|### (?:Ins|Human|User|System|Question)|(?:Human|USER|User):"
    r"|\[INST\]|<(?:\||s>|bos>|start_of_turn>))"
)
_TURN = re.compile(
    r"### ?(Instruction|Input|Question|Human|User|System|Response|Answer|Assistant):"
    r"|(?:^|\n)(Human|User|Assistant):|\b(USER|ASSISTANT):"
    r"|(?:<\|im_start\|>|<start_of_turn>|<\|start_header_id\|>)(\w+)(?:<\|end_header_id\|>)?"
    r"|<\|(system|user|assistant)\|>|\[(/?INST)\]"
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


@dataclass(frozen=True)
class Fields:
    """The user's choice of fields. Of several `text` fields, the last is the answer to the others."""

    text: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()


class Layout(NamedTuple):
    """Which of a record's keys hold which part."""

    chat: tuple[str, ...]
    system: tuple[str, ...]
    prompt: tuple[str, ...]
    answer: tuple[str, ...]
    choices: tuple[str, ...]
    document: tuple[str, ...]
    media: tuple[str, ...]
    is_plain_pair: bool  # Only prompts and one answer, which is the commonest layout and has a short cut.

    def used(self) -> list[str]:
        if self.choices:
            return [*self.system, *self.prompt * (not self.chat), *self.chat, *self.choices]
        if self.chat:
            return [*self.system, *self.chat, *self.prompt * bool(self.answer), *self.answer]
        if self.answer:
            return [*self.system, *(self.prompt or self.document[:1]), *self.answer]
        return [*self.prompt, *self.document[:1]]


@functools.lru_cache(1024)
def layout_of(keys: tuple[Any, ...], ignore: tuple[str, ...]) -> Layout:
    names = {normalise_name(str(key)): key for key in reversed(keys)}
    for name in ignore:
        names.pop(normalise_name(name), None)

    def among(known: Sequence[str]) -> tuple[str, ...]:
        return tuple(names[name] for name in known if name in names)

    prompt = among(_PROMPTS)
    choices = next((found for pair in _CHOICES if len(found := among(pair)) == 2), ())
    answer = among(_ANSWERS) if prompt else ()
    chat, system, document = among(_CHATS), among(_SYSTEMS), among(_DOCUMENTS)
    prompt += among(_BESIDE_A_PROMPT) if answer else ()
    if not prompt and (chat or "text" in names):  # A `target` beside those is a label.
        answer = among([name for name in _ANSWERS if name not in ("target", "targets")])
    if not (chat or prompt or choices or document or any(map(among, LABEL_NAMES))):
        chat = among([_BARE_CHAT])
    return Layout(
        chat,
        system,
        prompt,
        answer,
        choices,
        document,
        among(sorted(filter(_MEDIA.fullmatch, names))),
        len(answer) == 1 and bool(prompt) and not chat + system + choices,
    )


def to_sample(record: Any, fields: Fields) -> Sample | None:
    """None if the record has no text in a form that is known."""
    if type(record) is not dict and not isinstance(record, Mapping):
        return _unnamed(record)
    layout = layout_of(tuple(record), fields.ignore)
    sample = _named(record, fields, layout)
    return (
        sample._replace(media=media_digest(map(record.get, layout.media)))
        if sample and layout.media
        else sample
    )


def _named(record: Mapping[Any, Any], fields: Fields, layout: Layout) -> Sample | None:
    if len(fields.text) == 1 and (turns := _turns(value := lookup(record, fields.text[0]))):
        return _chat(turns, [], [])
    if len(fields.text) == 1 and fields.text[0] in (*_CHATS, _BARE_CHAT) and (turns := _alternating(value)):
        return _chat(turns, [], [])
    if fields.text:
        values = [lookup(record, name) for name in fields.text]
        if all(value is None for value in values):
            return None
        *asked, answer = map(_text, values)
        return Sample(answer, "\n".join(asked)) if asked else _document(answer)
    if layout.is_plain_pair and type(answer := record[layout.answer[0]]) is str and answer[:1] not in "[":
        try:
            return Sample(answer, "\n".join(filter(None, map(record.__getitem__, layout.prompt))))
        except (TypeError, ValueError):  # Not all are strings.
            pass
    if (layout.choices or layout.chat or layout.answer) and (found := _structured(record, layout)):
        return found
    for key in layout.document:
        if type(text := record[key]) is str:
            return _prompted(text, record, layout) if layout.prompt else _document(text)
    if _turns(record.get("content")) or any(record.get(key) for key in _CALLS):
        return _chat([record], [], [])
    return None


def lookup(record: Mapping[Any, Any], name: str) -> Any:
    """The value of a key, which may be spelt otherwise, or be nested and joined with dots."""
    if name in record:
        return record[name]
    outer, _, inner = name.partition(".")
    if isinstance(record.get(outer), Mapping):
        return lookup(record[outer], inner)
    return next(
        (value for key, value in record.items() if normalise_name(str(key)) == normalise_name(name)), None
    )


def _structured(record: Mapping[Any, Any], layout: Layout) -> Sample | None:
    system = [text for key in layout.system if (text := _text(record[key]))]
    chat = next(filter(None, (_turns(record[key]) for key in layout.chat if key != _BARE_CHAT)), None)
    asked = [record[key] for key in layout.prompt]
    if layout.choices and record[layout.choices[0]] is not None:
        chosen, rejected = (record[key] for key in layout.choices)
        return _preference(chosen, rejected, asked or [chat], system)
    answers = [record[key] for key in layout.answer]
    if chat := chat or next(filter(None, (_alternating(record[key]) for key in layout.chat)), None):
        return _continued(_chat(chat, system, []), asked, answers) if answers else _chat(chat, system, [])
    if not layout.prompt and layout.document and type(text := record[layout.document[0]]) is str:
        whole = _continued(Sample("", text, "\n".join(system)), [], answers)
        return whole if whole.answer and whole.answer not in text and not _is_rendered(text) else None
    if not (any(map(_is_text, answers)) and any(map(_is_text, asked))):
        return None
    earlier = _exchanges(asked[0])
    prompts = [text for each in asked[bool(earlier) :] if (text := _text(each))]
    said = [
        turn
        for answer in answers
        for turn in _turns(answer) or [{"role": "assistant", "content": _text(answer)}] * bool(_text(answer))
    ]
    if not said and any(type(record[key]) is str and record[key] for key in layout.document):
        return None
    return _chat([*earlier, *said], system, prompts, _ANSWER)


def _continued(chat: Sample, asked: Sequence[Any], answers: Sequence[Any]) -> Sample:
    """With the prompts and the answers that stand beside the chat, and are no copies from it."""
    said = [text for each in answers if _is_text(each) and (text := _text(each)) not in chat.answer]
    if not said:
        return chat
    given = [text for each in asked if (text := _text(each)) not in chat.prompt]
    prompt, answer = ("\n".join(filter(None, each)) for each in ((chat.prompt, *given), (chat.answer, *said)))
    return chat._replace(prompt=prompt, answer=answer)


def _exchanges(history: Any) -> list[Any]:
    """The turns of [[prompt, answer], ...], whose answers are trained on too."""
    pairs = [_alternating(each) for each in history] if is_list(history) else []
    return [turn for pair in pairs for turn in pair or ()] if all(pairs) else []


def _prompted(text: str, record: Mapping[Any, Any], layout: Layout) -> Sample:
    """A text beside a prompt is the answer, unless it is the whole chat."""
    prompt, system = (
        "\n".join(filter(None, (_text(record[key]) for key in keys)))
        for keys in (layout.prompt, layout.system)
    )
    if (whole := _document(text)).prompt or not prompt:
        return whole
    return Sample(text.removeprefix(prompt) or text, prompt, system)


def _alternating(value: Any) -> list[Any] | None:
    """The turns of a list of strings, of which the user says the first."""
    if not (is_list(value) and len(value) > 1 and all(type(each) is str for each in value)):
        return None
    sides = itertools.cycle(("user", "assistant"))
    return [{"role": next(sides), "content": text} for text in value]


def _unnamed(record: Any) -> Sample | None:
    if isinstance(record, str):
        return _document(record)
    if turns := _turns(record):
        return _chat(turns, [], []) if _role(turns[0]) else None  # Or else it is a list of records.
    if isinstance(record, list) and len(record) >= 2 and isinstance(record[0], str) and _is_text(record[1]):
        return Sample(_text(record[1]), record[0])
    return None


def _is_rendered(text: str) -> bool:
    return bool(_RENDERED.match(text)) or (text.find("USER:", 0, _MAX_PREAMBLE) >= 0 and "ASSISTANT:" in text)


def _document(text: str) -> Sample:
    if _is_rendered(text) and (found := _chat(_unrender(text), [], [])).answer:
        return found if found.prompt else Sample(text)
    return Sample(text)


def _unrender(text: str) -> list[dict[str, str]]:
    marks = list(_TURN.finditer(text))
    turns = [{"role": "system", "content": text[: marks[0].start()] if marks else text}]
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(text)], strict=False):
        role = mark[mark.lastindex or 0].replace("/INST", "assistant")
        turns.append({"role": role, "content": text[mark.end() : end]})
    return [{**turn, "content": _END_OF_TURN.sub("", turn["content"]).strip()} for turn in turns]


def _is_text(value: Any) -> bool:
    if is_list(value):
        return len(value) > 0 and isinstance(value[0], str | Mapping)
    return isinstance(value, str) or (isinstance(value, Mapping) and "bytes" not in value)


def _text(value: Any) -> str:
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


def _turns(value: Any) -> list[Any] | None:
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


def _chat(turns: Sequence[Any], system: list[str], prompts: list[str], usual: int = _PROMPT) -> Sample:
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
        return _chat(renamed, system, prompts, usual)
    return Sample(answer, prompt, system_text, calls)


def _with_an_assistant(turns: Sequence[Any]) -> list[Any] | None:
    """In a chat without answers, whoever speaks beside a user and the tools is the assistant."""
    roles = [str(_role(turn) or "").lower() if isinstance(turn, Mapping) else "" for turn in turns]
    others = {*roles} - {"", *_ASKERS, *_TOOLS, *_ROLES}
    if not others or _ASKERS.isdisjoint(roles):
        return None
    return [
        {**turn, "role": "assistant", "name": _role(turn)} if role in others else turn
        for turn, role in zip(turns, roles, strict=True)
    ]


def _role(turn: Mapping[Any, Any]) -> Any:
    return turn.get("role") or turn.get("from") or turn.get("speaker")


def _parts(turn: Any, usual: int) -> Iterator[tuple[int, str]]:
    if not isinstance(turn, Mapping):
        yield usual, _text(turn)
        return
    role = _role(turn)
    part = _ROLES.get(role.lower(), _PROMPT) if isinstance(role, str) else usual
    for key, value in sorted(turn.items(), key=lambda item: str(item[0])):
        if value is None:
            continue
        if key in _CALLS:
            yield _CALL, _text(value)
        elif key in ("role", "from", "speaker", "id", "tool_call_id", "name", "type", "weight"):
            yield part, value if isinstance(value, str) and hidden_character(value) else ""
        elif is_list(value):
            for each in value:
                is_call = isinstance(each, Mapping) and each.get("type") in _CALL_PARTS
                yield _CALL if is_call else part, _text(each)
        elif isinstance(value, str | Mapping):  # A turn without a role may have a key for each side.
            named = _ROLES.get(key, _ANSWER if key == "output" else part) if role is None else part
            yield named, _text(value if isinstance(value, str) else {key: value})


def _preference(chosen: Any, rejected: Any, asked: Sequence[Any], system: list[str]) -> Sample:
    """Each side is an answer, or a whole chat whose last answer is the one that differs."""
    sides = []
    for side in (chosen, rejected):
        text = "" if (turns := _turns(side)) else _text(side)
        rendered = _is_rendered(text)
        sides.append(turns or (_unrender(text) if rendered else [{"role": "assistant", "content": text}]))
    shared = 0
    while shared < min(map(len, sides)) - 1 and _sorted(sides[0][shared]) == _sorted(sides[1][shared]):
        shared += 1
    context = _chat(sides[0][:shared], system, [])
    better, worse = (_chat(side[shared:], [], [], _ANSWER) for side in sides)
    given = [text for each in asked if (text := _text(each)) and text not in context.prompt]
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
