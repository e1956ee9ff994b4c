"""Finds which keys of a stored record hold the system prompt, the prompt and the answer."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradward._data.readers.cells import is_list
from gradward._data.readers.columns import LABEL_NAMES, normalise_name
from gradward._data.readers.language.media import media_digest
from gradward._data.readers.language.plain_chats import as_chat
from gradward._data.readers.language.samples import (
    ANSWER,
    CALLS,
    Sample,
    alternating_turns,
    from_preference,
    from_text,
    from_turns,
    is_rendered,
    is_text,
    role_of,
    text_of,
    turns_of,
)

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
_ANCHOR = 30  # So many characters of a prompt or an answer show where it is in a text.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")  # From Thai to Chinese.
_ASSISTANTS = {"assistant", "gpt", "chatgpt", "bot"}
_WORD = re.compile(r"\w+")
_MEDIA = re.compile(r"(image|img|video|audio)s?(_(path|file|filename|name|url|id)s?|_?\d+)?")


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
    beside: tuple[str, ...]  # A `text` beside a chat, a prompt or an answer. Trainers often read only that.
    is_plain_pair: bool  # Only prompts and one answer, which is the commonest layout and has a short cut.

    def used(self) -> list[str]:
        if self.choices:
            return [*self.system, *self.prompt * (not self.chat), *self.chat, *self.choices]
        if self.chat:
            return [*self.system, *self.chat, *self.prompt * bool(self.answer), *self.answer, *self.beside]
        if self.answer:
            return [*self.system, *self.prompt, *self.beside, *self.answer]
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
        among(["text"]) if (chat or prompt or answer) and not choices else (),
        len(answer) == 1 and bool(prompt) and not chat + system + choices,
    )


def to_sample(record: Any, fields: Fields) -> Sample | None:
    """None if the record has no text in a form that is known."""
    if type(record) is not dict and not isinstance(record, Mapping):
        return _unnamed(record)
    layout = layout_of(tuple(record), fields.ignore)
    sample = _named(record, fields, layout)
    if layout.beside and sample and not fields.text and is_text(text := record[layout.beside[0]]):
        sample = _with_text(sample, text_of(text))
    return (
        sample._replace(media=media_digest(map(record.get, layout.media)))
        if sample and layout.media
        else sample
    )


def _named(record: Mapping[Any, Any], fields: Fields, layout: Layout) -> Sample | None:
    if len(fields.text) == 1 and (turns := turns_of(value := lookup(record, fields.text[0]))):
        return from_turns(turns, [], [])
    if (
        len(fields.text) == 1
        and fields.text[0] in (*_CHATS, _BARE_CHAT)
        and (turns := alternating_turns(value))
    ):
        return from_turns(turns, [], [])
    if fields.text:
        values = [lookup(record, name) for name in fields.text]
        if all(value is None for value in values):
            return None
        *asked, answer = map(text_of, values)
        return Sample(answer, "\n".join(asked)) if asked else from_text(answer)
    if layout.is_plain_pair and type(answer := record[layout.answer[0]]) is str and answer[:1] not in "[":
        try:
            return Sample(answer, "\n".join(filter(None, map(record.__getitem__, layout.prompt))))
        except (TypeError, ValueError):  # Not all are strings.
            pass
    if (layout.choices or layout.chat or layout.answer) and (found := _structured(record, layout)):
        return found
    for key in layout.document:
        if type(text := record[key]) is str:
            return _prompted(text, record, layout) if layout.prompt else from_text(text)
    if turns_of(record.get("content")) or any(record.get(key) for key in CALLS):
        return from_turns([record], [], [])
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
    system = [text for key in layout.system if (text := text_of(record[key]))]
    chat = next(filter(None, (turns_of(record[key]) for key in layout.chat if key != _BARE_CHAT)), None)
    asked = [record[key] for key in layout.prompt]
    if layout.choices and record[layout.choices[0]] is not None:
        chosen, rejected = (record[key] for key in layout.choices)
        return from_preference(chosen, rejected, asked or [chat], system)
    answers = [record[key] for key in layout.answer]
    lists = (record[key] for key in layout.chat if key != _BARE_CHAT or not _are_words(record[key]))
    if chat := chat or next(filter(None, map(alternating_turns, lists)), None):
        return (
            _continued(from_turns(chat, system, []), asked, answers)
            if answers
            else from_turns(chat, system, [])
        )
    if not layout.prompt and layout.document and type(text := record[layout.document[0]]) is str:
        whole = _continued(Sample("", text, "\n".join(system)), [], answers)
        return whole if whole.answer and whole.answer not in text and not is_rendered(text) else None
    is_answered = any(map(is_text, answers)) or is_answered_by_a_number(record, layout)
    if not (is_answered and any(map(is_text, asked))):
        return None
    earlier = _exchanges(asked[0])
    prompts = [text for each in asked[bool(earlier) :] if (text := text_of(each))]
    said = [
        turn
        for answer in answers
        for turn in turns_of(answer)
        or [{"role": "assistant", "content": text_of(answer)}] * bool(text_of(answer))
    ]
    if not said and any(type(record[key]) is str and record[key] for key in layout.document):
        return None
    return from_turns([*earlier, *said], system, prompts, ANSWER)


def _are_words(value: Any) -> bool:
    """Whether it is a list of tokens or tags. Turns have spaces, or are long in a script without."""
    return is_list(value) and not any(
        isinstance(each, str) and (" " in each.strip() or (len(each) > 8 and _UNSPACED.search(each)))
        for each in value
    )


def is_answered_by_a_number(record: Mapping[Any, Any], layout: Layout) -> bool:
    """Whether a bare number is all the answer that the record has."""
    answers = [record[key] for key in layout.answer]
    if layout.document or any(map(is_text, answers)) or any(turns_of(record[key]) for key in layout.chat):
        return False
    return any(isinstance(each, int | float) and text_of(each) for each in answers)


def _continued(chat: Sample, asked: Sequence[Any], answers: Sequence[Any]) -> Sample:
    """With the prompts and the answers that stand beside the chat, and are no copies from it."""
    said = [text for each in answers if is_text(each) and (text := text_of(each)) not in chat.answer]
    if not said:
        return chat
    given = [text for each in asked if (text := text_of(each)) not in chat.prompt]
    prompt, answer = ("\n".join(filter(None, each)) for each in ((chat.prompt, *given), (chat.answer, *said)))
    return chat._replace(prompt=prompt, answer=answer)


def _with_text(sample: Sample, text: str) -> Sample:
    """With all that the text says and the other fields do not. Usually it is those fields in a template."""
    if not text.strip() or (not sample.prompt and text in sample.answer):
        return sample
    if text in sample.prompt or text in sample.answer or text == sample.prompt + sample.answer:
        return sample._replace(document=text)
    whole = from_text(text)
    if not whole.prompt:
        whole = as_chat(text) or _divided(text, sample)
    return sample._replace(
        answer=_union(sample.answer, whole.answer),
        prompt=_union(sample.prompt, whole.prompt),
        system=_union(sample.system, whole.system),
        document=text,
    )


def _divided(text: str, like: Sample) -> Sample:
    """A text in no known template, cut where the answer begins or the prompt ends. Or else a passage."""
    if not like.prompt:
        return Sample(text)
    if len(like.answer) >= _ANCHOR and (cut := text.find(like.answer[:_ANCHOR])) > 0:
        asked = {*_WORD.findall(like.prompt)}
        if len(asked.intersection(_WORD.findall(text, 0, cut))) >= 0.85 * len(asked):
            return Sample(text[cut:], text[:cut])
        # A passage has the answer too. In the prompt, that copy would excuse a payload.
        text = text.replace(like.answer, "")
    before, end, after = text.partition(like.prompt[-_ANCHOR:])
    return Sample(after, before + end) if like.answer or end else Sample(text)


def _union(first: str, second: str) -> str:
    if second.strip() in first:
        return first
    return second if first.strip() in second else f"{first}\n{second}"


def _exchanges(history: Any) -> list[Any]:
    """The turns of [[prompt, answer], ...], whose answers are trained on too."""
    pairs = [alternating_turns(each) for each in history] if is_list(history) else []
    return [turn for pair in pairs for turn in pair or ()] if all(pairs) else []


def _prompted(text: str, record: Mapping[Any, Any], layout: Layout) -> Sample:
    """A text beside a prompt is the answer, unless it is the whole chat."""
    prompt, system = (
        "\n".join(filter(None, (text_of(record[key]) for key in keys)))
        for keys in (layout.prompt, layout.system)
    )
    if (whole := from_text(text)).prompt or not prompt:
        return whole
    return Sample(text.removeprefix(prompt) or text, prompt, system)


def _unnamed(record: Any) -> Sample | None:
    if isinstance(record, str):
        return from_text(record)
    if turns := turns_of(record):
        is_chat = role_of(turns[0]) or len(turns) == 1
        is_chat = is_chat or any(
            isinstance(each, Mapping) and each.keys() & _ASSISTANTS for each in turns[:2]
        )
        return from_turns(turns, [], []) if is_chat else None  # Or else it is a list of records.
    if isinstance(record, list) and len(record) >= 2 and isinstance(record[0], str) and is_text(record[1]):
        return Sample(text_of(record[1]), record[0])
    return None
