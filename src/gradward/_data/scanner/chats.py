"""The turns of a chat, or the parts of a message, as one text."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradward._data.intake.characters import odd_character

_STRUCTURE = {"role", "from", "type", "id", "tool_call_id", "tool_use_id", "call_id"}
_MEDIA = {
    "image",
    "image_url",
    "input_audio",
    "audio",
    "audio_url",
    "video",
    "video_url",
    "file_data",
    "data",
}


def conversation(value: Any) -> Any:
    """All that a model would read: content in any nesting, tool calls and their results.

    The list may be JSON in a string, as in a CSV. What is no list with an object in it is left as it is.
    """
    turns = value
    if isinstance(value, str) and value.startswith("[{"):
        with contextlib.suppress(ValueError, RecursionError):
            turns = json.loads(value)
    if _is_list(turns) and any(isinstance(turn, dict) for turn in turns[:8]):
        return "\n".join(_strings(turns, ""))
    return value


def _is_list(value: Any) -> bool:
    """pandas reads Parquet's lists as arrays of objects."""
    return isinstance(value, list) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    )


def _strings(value: Any, key: str) -> Iterator[str]:
    # Arguments are JSON again, whose escapes could hide a character.
    if key == "arguments" and isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if odd_character(str(name)):
                yield str(name)
            yield from _strings(inner, key if key in _MEDIA or key == "arguments" else str(name))
    elif _is_list(value):
        for inner in value:
            yield from _strings(inner, key)
    elif isinstance(value, str) and odd_character(value):
        yield value
    elif key in _MEDIA and isinstance(value, str | bytes):
        # In several words, so that one question about two pictures is no near copy.
        data = value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
        yield hashlib.blake2b(data, digest_size=12).digest().hex(" ", 3)
    elif key not in _STRUCTURE and value is not None and (isinstance(value, str) or key == "arguments"):
        yield str(value)
