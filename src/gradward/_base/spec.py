"""The little language of `name(key=value, ...)` in which rules and attacks are typed."""

import ast
from typing import Any

from gradward._base.errors import ConfigError

MAX_LENGTH = 1000


def parse_call(text: str) -> tuple[str, dict[str, Any]]:
    """Split `"clip(radius=2.5)"` into `("clip", {"radius": 2.5})`. Nothing is evaluated but literals."""
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"A name with its options has at most {MAX_LENGTH} characters, not {len(text)}.")
    name, bracket, rest = text.strip().partition("(")
    if not bracket:
        return name, {}
    malformed = ConfigError(f"Cannot read {text!r}. Write options as name(key=value, ...), each key once.")
    try:
        call = ast.parse(f"call({rest}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise malformed
        options = {item.arg: ast.literal_eval(item.value) for item in call.keywords if item.arg}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise malformed from None
    if len(options) != len(call.keywords):
        raise malformed
    return name.strip(), options
