"""A call in the checked code, in the form that the rules query."""

import ast
import re
from functools import cached_property

from gradward._deploy.checker.context import UNKNOWN
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.python.symbols import Block, last_name
from gradward._deploy.checker.python.values import Composite, Evaluator, Ref, Value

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


def location_of(file: str, node: ast.expr) -> Location:
    return Location(file, node.lineno, node.end_lineno)


class Call:
    """A call, with the names that its function may have and the values that its arguments may take."""

    def __init__(self, node: ast.Call, block: Block, evaluator: Evaluator, file: str) -> None:
        self.node, self.block, self.location = node, block, location_of(file, node)
        self.evaluator, self.symbols = evaluator, evaluator.symbols
        self.names = sorted(_canonical(name) for name in evaluator.names(node.func, block))
        self.word = last_name(node)  # All that is known of a method on an unknown object.
        self.owner = last_name(getattr(node.func, "value", None))

    def named(self, pattern: re.Pattern[str]) -> str | None:
        """The first of the function's possible names that matches."""
        return next((name for name in self.names if pattern.fullmatch(name)), None)

    @cached_property
    def keywords(self) -> dict[object, list[Value]]:
        return self.evaluator.keywords(self.node, self.block).entries

    def argument(self, keyword: str, position: int | None = None) -> list[Value]:
        """The values that an argument may take. Empty if it is not given."""
        if keyword in self.keywords:
            return self.keywords[keyword]
        if position is not None and position < len(self.node.args):
            return self.evaluator.of(self.node.args[position], self.block)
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
        given = [self.evaluator.of(each, self.block) for each in self.node.args] + list(
            self.keywords.values()
        )
        flat = [value for values in given for value in values]
        inner = _within(flat)
        return [each for each in (*flat, *inner, *_within(inner)) if isinstance(each, str)]


def _within(values: list[Value]) -> list[Value]:
    return [
        each for t in values if isinstance(t, Composite) for items in t.entries.values() for each in items
    ]


def _canonical(name: str) -> str:
    for pattern, canonical in _SYNONYMS:
        name = pattern.sub(canonical, name)
    return name
