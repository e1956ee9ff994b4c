"""What a manifest's `ignore` patterns leave out. Their meaning is part of the manifest's format.

That is why no library decides it: an upgrade must not change what a signature covers.
"""

import fnmatch
import re
from collections.abc import Callable, Sequence

from gradward._base.errors import ConfigError
from gradward._base.text import printable

Ignored = Callable[[str, bool], bool]  # Takes a relative path, and whether it is a folder.

_PIECE = re.compile(r"\*+|\\.|\[[!^]?+[^/][^]/]*\]|.", re.DOTALL)


def as_in_gitignore(patterns: Sequence[str]) -> Ignored | None:
    """As in format 2. The last pattern that matches decides. The walk enters no ignored folder."""
    rules = [(_glob(each), each.endswith("/"), not each.startswith("!")) for each in reversed(patterns)]

    def ignored(name: str, is_folder: bool) -> bool:
        for glob, only_folders, leaves_out in rules:
            if (is_folder or not only_folders) and glob.fullmatch(name):
                return leaves_out
        return False

    return ignored if rules else None


def _glob(pattern: str) -> re.Pattern[str]:
    path = pattern.removeprefix("!").rstrip("/")
    *folders, last = path.removeprefix("./").lstrip("/").split("/") if "/" in path else ("**", path)
    parts = ["(?:.*/)?" if each == "**" else f"{_name(each)}/" for each in folders]
    try:
        return re.compile("".join(parts) + (".+" if last == "**" else _name(last)), re.DOTALL)
    except re.error:
        raise ConfigError(
            f"Cannot understand the pattern {printable(pattern)}. Write it as a line of a .gitignore."
        ) from None


def _name(glob: str) -> str:
    def translated(piece: str) -> str:
        if piece[0] in "*?":
            return "[^/]*" if piece[0] == "*" else "[^/]"
        if piece[0] == "[" and len(piece) > 1:
            return "(?!/)" + re.sub(r"^\[!", "[^", piece)
        return re.escape(piece[-1])

    return "".join(map(translated, _PIECE.findall(glob)))


def as_in_format_1(patterns: Sequence[str]) -> Ignored | None:
    """In a pattern with a slash, `*` matches slashes too. A slash at the end means nothing."""
    expression = re.compile("|".join(map(_in_format_1, patterns)))
    return (lambda name, _: bool(expression.match(name))) if patterns else None


def crossing_folders(patterns: Sequence[str]) -> list[str]:
    """Those that leave out more in format 1 than they would in a .gitignore."""
    return [each for each in patterns if "/" in each.rstrip("/") and "*" in each.rstrip("*/")]


def _in_format_1(pattern: str) -> str:
    pattern = pattern.rstrip("/")
    if "/" in pattern:
        return fnmatch.translate(pattern.removeprefix("./").lstrip("/"))
    return r"(?s:.*/)?(?=[^/]*\Z)" + fnmatch.translate(pattern)
