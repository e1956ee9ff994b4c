"""One call, as the rules look at it."""

import ast
import re
from functools import cached_property

from gradward._deploy.posture.code.scopes import Spot, word_of
from gradward._deploy.posture.code.values import Ref, Table, Value, Values
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.survey import UNKNOWN

# Other spellings of the same thing.
_SYNONYMS = (
    (re.compile(r"^torch\.distributed\.distributed_c10d\."), "torch.distributed."),
    (re.compile(r"^torch\.serialization\."), "torch."),
    (
        re.compile(r"^(pytorch_lightning|lightning\.pytorch|lightning_fabric|lightning\.fabric)\."),
        "lightning.",
    ),
    (re.compile(r"^(_pickle|cPickle|pickle5|six\.moves\.cPickle)\."), "pickle."),
)


def place_of(file: str, node: ast.expr) -> Place:
    return Place(file, node.lineno, node.end_lineno)


class Call:
    def __init__(self, node: ast.Call, spot: Spot, values: Values, file: str) -> None:
        self.node, self.spot, self.values, self.place = node, spot, values, place_of(file, node)
        self.names = sorted(_usual(name) for name in values.names(node.func, spot))
        self.word = word_of(node)  # All that is known of a method on an unknown object.
        self.owner = word_of(getattr(node.func, "value", None))

    def named(self, pattern: re.Pattern[str]) -> str | None:
        return next((name for name in self.names if pattern.fullmatch(name)), None)

    @cached_property
    def keywords(self) -> dict[object, list[Value]]:
        return self.values.keywords(self.node, self.spot).entries

    def argument(self, keyword: str, position: int | None = None) -> list[Value]:
        """What it may be. Empty if it is not given."""
        if keyword in self.keywords:
            return self.keywords[keyword]
        if position is not None and position < len(self.node.args):
            return self.values.of(self.node.args[position], self.spot)
        return []

    def may_be(self, keyword: str, truth: bool) -> bool:
        return any(isinstance(each, int) and bool(each) is truth for each in self.argument(keyword))

    def texts(self, keyword: str, position: int | None = None) -> list[str]:
        return [
            each for each in self.argument(keyword, position) if isinstance(each, str) and each != UNKNOWN
        ]

    def number(self, keyword: str, position: int | None = None) -> int | None:
        found = [each for each in self.argument(keyword, position) if type(each) is int and 0 < each < 10**7]
        return found[0] if found and isinstance(found[0], int) else None

    def refers(self, keyword: str, position: int | None = None) -> list[str]:
        return [each.name for each in self.argument(keyword, position) if isinstance(each, Ref)]

    def all_texts(self) -> list[str]:
        """In every argument, and in the lists and dicts among them."""
        given = [self.values.of(each, self.spot) for each in self.node.args] + list(self.keywords.values())
        flat = [value for values in given for value in values]
        inner = _within(flat)
        return [each for each in (*flat, *inner, *_within(inner)) if isinstance(each, str)]


def _within(values: list[Value]) -> list[Value]:
    return [each for t in values if isinstance(t, Table) for items in t.entries.values() for each in items]


def _usual(name: str) -> str:
    for pattern, usual in _SYNONYMS:
        name = pattern.sub(usual, name)
    return name
