"""A command's flags, however they are spelled."""

import re
from itertools import pairwise

from gradward._deploy.posture.survey import UNKNOWN


class Flags:
    """`--a-b 1`, `--a_b 1` and `--a-b=1` are the same. A flag that stands alone has the value ""."""

    def __init__(self, words: list[str]) -> None:
        self.pairs: list[tuple[str, str]] = []
        # Whether a variable that is not known may hold more flags.
        self.hidden = any(b == UNKNOWN and not a.startswith("-") for a, b in pairwise(words))
        for word, following in zip(words, [*words[1:], "-"], strict=False):
            if re.fullmatch(r"-[Nn][0-9][\d-]*", word):  # As Slurm takes them.
                self.pairs.append((word[:2], word[2:]))
            elif word.startswith("-"):
                name, equals, value = word.partition("=")
                value = value if equals else "" if following.startswith("-") else following
                self.pairs.append((name.replace("_", "-"), value))

    def all(self, *names: str) -> list[str]:
        return [value for name, value in self.pairs if name in names]

    def get(self, *names: str) -> str | None:
        return next(iter(self.all(*names)), None)

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None


def count(text: object) -> int | None:
    """A number above 0. Of an elastic range such as `2:8`, the least."""
    found = re.fullmatch(r"([0-9]{1,7})(?:[:-][0-9]+)?", str(text).strip())
    return (int(found[1]) or None) if found else None
