"""Reads a TOML file and its tables. Every error gives the key and the fix."""

import contextlib
import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.files import decoded, read_typed
from gradward._base.options import parse_seconds
from gradward._base.text import printable
from gradward._server.identity.identity import LONGEST_NAME

_MISSING: Any = object()
_HINTS = (
    (r"[\u201c\u201d\u2018\u2019]", 'Use straight quotes, "like these".'),
    (r"[\u00a0\u200b]", "It has a space that is not an ordinary one. Type the line again."),
    (r'"[^"]*\\', "In a path, use forward slashes or 'single quotes'."),
    (r"=\s*(True|False|TRUE|FALSE|yes|no)\b", "Write true or false, in lower case."),
    (r"=\s*\d+,\d+\s*$", "Write numbers with a decimal point, and without commas."),
    (r"^\s*[\w.]+\s*:", "Write key = value."),
    (r"^\s*(;|//)", "A comment starts with #."),
    (r"=\s*[^\s\"'\[{]", 'Text needs quotes, as in key = "value".'),
)


def read_toml(path: Path) -> dict[str, Any]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a file. Give the path of a job.toml.")
    data = read_typed(path, "a job's settings")
    try:
        text = decoded(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    lines = re.split(r"\r\n|\r|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        found = re.search(r"at line (\d+)", str(error))
        wrong = lines[int(found[1]) - 1] if found else lines[-1]
        hint = next((hint for pattern, hint in _HINTS if re.search(pattern, wrong)), "")
        key = printable(wrong.partition("=")[0].strip()[:60])  # The value may be a secret.
        raise ConfigError(f"{path} is not TOML, near {key!r}: {error}. {hint}".strip()) from None


class Table:
    def __init__(self, values: Mapping[str, Any], name: str, base: Path) -> None:
        self.values, self._prefix, self._base = values, f"{name}." if name else "", base

    def only(self, keys: Collection[str], homes: Mapping[str, str]) -> None:
        """`homes` names the table that each key of the whole file belongs in, for one that has strayed."""
        for key in self.values:
            if key in keys:
                continue
            if key in homes:
                home = f"under [{homes[key]}]" if homes[key] else "at the top, before any [table]"
                raise ConfigError(f"{self._prefix}{key} is in the wrong place. Move it {home}.")
            raise unknown(f"key in [{self._prefix[:-1]}]:" if self._prefix else "key", key, keys)

    def wrong(self, key: str, wanted: str) -> ConfigError:
        if key not in self.values:
            return ConfigError(f"{self._prefix}{key} is missing. It must be {wanted}.")
        return ConfigError(f"{self._prefix}{key} must be {wanted}, not {repr(self.values[key])[:80]}.")

    def table(self, key: str) -> "Table":
        if not isinstance(values := self.values.get(key, {}), dict):
            raise self.wrong(key, f"a table, under a line [{self._prefix}{key}]")
        return Table(values, self._prefix + key, self._base)

    def text(self, key: str, wanted: str, default: Any = _MISSING) -> Any:
        value = self.values.get(key, default)
        if value is _MISSING or (key in self.values and not (isinstance(value, str) and value.strip())):
            raise self.wrong(key, wanted)
        return value.strip() if isinstance(value, str) else value

    def path(self, key: str, wanted: str, default: Any = _MISSING) -> Any:
        """From the file's own folder."""
        if (text := self.text(key, wanted, default)) is not None and "\0" in text:
            raise self.wrong(key, wanted)
        return text and Path(os.path.abspath(self._base / os.path.expanduser(text)))

    def whole(self, key: str, least: int, default: Any = _MISSING) -> Any:
        value = self.values.get(key, default)
        if isinstance(value, float) and value.is_integer():  # Such as 1e5.
            value = int(value)
        if value is _MISSING or (
            key in self.values and (type(value) is not int or not least <= value < 2**62)
        ):
            raise self.wrong(key, f"a whole number, {least} or more, without quotes")
        return value

    def number(self, key: str, wanted: str, default: Any, infinite: bool = False) -> Any:
        if key not in self.values:
            return default
        value = self.values[key]
        if type(value) not in (int, float) or not value > 0 or (value > 1e300 and not infinite):
            raise self.wrong(key, wanted)
        return math.inf if value > 1e300 else float(value)

    def seconds(self, key: str, default: Any) -> Any:
        wanted = 'seconds above 0, such as 30, "2m" or "1h30m"'
        if not isinstance(text := self.values.get(key), str):
            return self.number(key, wanted, default)
        with contextlib.suppress(ConfigError):
            if seconds := parse_seconds(text, unit_optional=True):
                return seconds
        raise self.wrong(key, wanted)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.wrong(key, "true or false, without quotes")
        return value

    def texts(self, key: str, example: str) -> tuple[str, ...]:
        """One may stand without its brackets."""
        values = self.values.get(key, [])
        values = [values] if isinstance(values, str) else values
        if not isinstance(values, list) or not all(isinstance(each, str) and each.strip() for each in values):
            raise self.wrong(key, f'a list such as ["{example}"]')
        texts = tuple(each.strip() for each in values)
        if len(set(texts)) < len(texts):
            raise self.wrong(key, "a list with nothing in it twice")
        return texts

    def names(self, key: str, example: str) -> tuple[str, ...]:
        """Only such as a certificate can have. No other could ever join."""
        names, given = self.texts(key, example), self.values.get(key, [])
        for name in [given] if isinstance(given, str) else given:
            if not name.isprintable() or len(name.strip()) > LONGEST_NAME:
                raise ConfigError(
                    f"{self._prefix}{key} has {name[:80]!a}, which no certificate can be named. A name has "
                    f"up to {LONGEST_NAME} printable characters, on one line."
                )
        return names
