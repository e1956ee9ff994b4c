"""What an expression may stand for: constants, and things known by their dotted names."""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gradward._deploy.posture.code.scopes import Binding, Index, Spot, latest
from gradward._deploy.posture.survey import UNKNOWN

_DEEPEST, _MOST, _LONGEST_TEXT = 24, 12, 500
_SAME = {"str", "int", "bool", "torch.compile", "pathlib.Path", "urllib.request.Request", "sorted", "list"}
_SAME |= {"os.path.expanduser", "os.path.abspath", "os.fspath", "tqdm.tqdm"}
_WITH_DEFAULT = {"os.getenv", "os.environ.get"}


@dataclass(frozen=True)
class Ref:
    """Such as `torch.load`, or `requests.Session().get` for the method of what a call returns."""

    name: str
    made: ast.Call | None = None
    preset: "Table | None" = None  # Keywords from `functools.partial`.


@dataclass(frozen=True, eq=False)
class Table:
    """A dict, or a list under the key None."""

    entries: "dict[object, list[Value]]" = field(default_factory=dict)


Value = Ref | Table | str | int | float | None  # The text UNKNOWN is a value that could be anything.
Link = Callable[[Ref], list[Value]]


class Values:
    """`link` follows a name into the project's other modules."""

    def __init__(self, index: Index, link: Link) -> None:
        self.index, self._link, self._depth = index, link, 0
        self._known: dict[ast.AST, list[Value]] = {}

    def of(self, node: ast.AST, spot: Spot) -> list[Value]:
        if node not in self._known:
            if self._depth > _DEEPEST:
                return [UNKNOWN]
            self._known[node] = [UNKNOWN]  # For an expression that depends on itself.
            self._depth += 1
            self._known[node] = _distinct(self._evaluate(node, spot))
            self._depth -= 1
        return self._known[node]

    def names(self, node: ast.AST, spot: Spot) -> set[str]:
        return {value.name for value in self.of(node, spot) if isinstance(value, Ref)}

    def texts(self, node: ast.AST, spot: Spot) -> list[str]:
        found = self.of(node, spot)
        return [str(each) if isinstance(each, str | int) else UNKNOWN for each in found]

    def keywords(self, call: ast.Call, spot: Spot) -> Table:
        """Including those of a partial and of `**`. The key UNKNOWN marks that there may be more."""
        found: dict[object, list[Value]] = {}
        for callee in self.of(call.func, spot):
            if isinstance(callee, Ref) and callee.preset:
                found |= callee.preset.entries
        for each in call.keywords:
            values = self.of(each.value, spot)
            if each.arg:
                found[each.arg] = values
            for value in () if each.arg else values:
                found |= value.entries if isinstance(value, Table) else {UNKNOWN: []}
        return Table(found)

    def exports(self) -> dict[str, list[Value]]:
        """What other modules can import. No syntax tree is kept alive by it."""
        return {
            name: [_detached(value) for value in _distinct(self._bound(latest(bindings, ())))]
            for name, bindings in self.index.top.bindings.items()
        }

    def _evaluate(self, node: ast.AST, spot: Spot) -> Iterable[Value]:
        match node:
            case ast.Constant(value=int() as number) if number >= 2**64:
                return [UNKNOWN]
            case ast.Constant(value=str() | int() | float() | None as value):
                return [value[:_LONGEST_TEXT] if isinstance(value, str) else value]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as number)) if number < 2**64:
                return [-number]
            case ast.Name():
                return self._named(node, spot)
            case ast.Attribute():
                return self._attribute(node, spot)
            case ast.Call():
                return self._called(node, spot)
            case ast.ClassDef() if any(getattr(part, "name", "") == "find_class" for part in node.body):
                return [Ref(f"class {node.name}")]  # An unpickler that decides for itself what may be loaded.
            case ast.ClassDef():
                bases = (value for base in node.bases for value in self.of(base, spot))
                return [Ref(f"class {node.name}"), *bases]
            case ast.IfExp():
                return [*self.of(node.body, spot), *self.of(node.orelse, spot)]
            case ast.BoolOp(op=ast.Or()):
                return [value for part in node.values for value in self.of(part, spot)]
            case ast.NamedExpr() | ast.FormattedValue() | ast.Await():
                return self.of(node.value, spot)
            case ast.JoinedStr():
                return self._joined(node.values, spot, "")
            case ast.BinOp(op=ast.Add() | ast.Div()):
                return self._joined([node.left, node.right], spot, "/" * isinstance(node.op, ast.Div))
            case ast.BinOp(op=ast.Mod()):
                return [re.sub(r"%[\d.]*[sdr]", UNKNOWN, text) for text in self.texts(node.left, spot)]
            case ast.List() | ast.Tuple() | ast.Set():
                return [Table({None: [value for item in node.elts[:64] for value in self.of(item, spot)]})]
            case ast.Dict():
                return [self._table(zip(node.keys[:256], node.values, strict=False), spot)]
            case ast.Subscript():
                keys = self.of(node.slice, spot)
                return [value for table in self.of(node.value, spot) for value in _items(table, keys)]
        return [UNKNOWN]

    def _named(self, node: ast.Name, spot: Spot) -> Iterator[Value]:
        if not (bindings := self.index.visible(node, spot)):
            for base in self.index.stars:
                yield from self._link(Ref(f"{base}.{node.id}"))
            yield Ref(node.id)
        for value in self._bound(bindings):
            if isinstance(value, Table):
                added = self.index.items.get(node.id, [])[:64]
                pairs = [(key, each.value) for key, each in added if each.spot.scope is spot.scope]
                value = Table(value.entries | self._table(pairs, spot).entries)
            yield value

    def _bound(self, bindings: Iterable[Binding]) -> Iterator[Value]:
        for value, spot, _, each, _ in bindings:
            if isinstance(value, str):
                yield from self._link(Ref(value))
            elif value is None:
                yield UNKNOWN
            else:
                for found in self.of(value, spot):
                    yield from _items(found, [UNKNOWN]) if each else [found]

    def _attribute(self, node: ast.Attribute, spot: Spot) -> Iterator[Value]:
        attributes = self.index.attributes
        if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"):
            yield from self._bound(attributes.get(node.attr, [])[:_MOST])
            yield UNKNOWN
            return
        for owner in self.of(node.value, spot):
            if isinstance(owner, Ref) and owner.name.startswith("class "):
                yield from self._bound(attributes.get(node.attr, [])[:_MOST])
            yield from self._link(Ref(f"{owner.name}.{node.attr}")) if isinstance(owner, Ref) else [UNKNOWN]
        if re.search(
            r"args|opts?|config|cfg|flags", getattr(node.value, "id", getattr(node.value, "attr", ""))
        ):
            yield from self._bound(attributes.get(f"--{node.attr}", [])[:_MOST])

    def _called(self, call: ast.Call, spot: Spot) -> Iterator[Value]:
        given = call.args
        if isinstance(call.func, ast.Attribute) and call.func.attr == "format":
            yield from (re.sub(r"\{[^{}]*\}", UNKNOWN, text) for text in self.texts(call.func.value, spot))
            return
        for callee in self.of(call.func, spot):
            name = callee.name if isinstance(callee, Ref) else UNKNOWN
            if (name in _SAME and given) or (
                name == "gradward.Rule" and len(given) == 1 and not call.keywords
            ):
                yield from self.of(given[0], spot)
            elif name in _WITH_DEFAULT and len(given) > 1:
                yield from (UNKNOWN, *self.of(given[1], spot))
            elif name in ("os.path.join", "urllib.parse.urljoin"):
                yield from self._joined(given, spot, "/")
            elif name == "tempfile.gettempdir":
                yield "/tmp"
            elif name in ("importlib.import_module", "__import__") and given:
                yield from map(Ref, self.texts(given[0], spot))
            elif name == "getattr" and len(given) > 1:
                pairs = itertools.product(sorted(self.names(given[0], spot)), self.texts(given[1], spot))
                yield from _distinct(Ref(f"{owner}.{attribute}") for owner, attribute in pairs)
            elif name == "functools.partial" and given:
                yield from (Ref(each, None, self.keywords(call, spot)) for each in self.names(given[0], spot))
            elif name == "dict":
                yield self.keywords(call, spot)
            else:
                yield UNKNOWN if name == UNKNOWN else Ref(f"{name}()", call)

    def _joined(self, parts: Iterable[ast.expr], spot: Spot, between: str) -> list[Value]:
        choices = itertools.product(*(self.texts(part, spot) for part in parts))
        joined = (between.join(choice)[:_LONGEST_TEXT] for choice in itertools.islice(choices, _MOST))
        return [text if text.strip(UNKNOWN + between) else UNKNOWN for text in joined]

    def _table(self, pairs: Iterable[tuple[ast.expr | None, object]], spot: Spot) -> Table:
        entries: dict[object, list[Value]] = {}
        for key, node in pairs:
            values: list[Value] = self.of(node, spot) if isinstance(node, ast.expr) else [UNKNOWN]
            for value in values if key is None else ():
                entries |= value.entries if isinstance(value, Table) else {UNKNOWN: []}
            if key is not None:
                entries[self.texts(key, spot)[0]] = values
        return Table(entries)


def _items(table: Value, keys: list[Value]) -> list[Value]:
    if not isinstance(table, Table):
        return [UNKNOWN]
    if None in table.entries or not all(isinstance(key, str) and key != UNKNOWN for key in keys):
        return [value for values in table.entries.values() for value in values]
    return [value for key in keys for value in table.entries.get(key, [UNKNOWN])]


def _distinct(values: Iterable[Value]) -> list[Value]:
    found = {(type(value), value): value for value in itertools.islice(values, 256)}
    return list(found.values())[:_MOST] or [UNKNOWN]


def _detached(value: Value, depth: int = 0) -> Value:
    if isinstance(value, Table):
        entries = value.entries.items() if depth < 2 else ()
        return Table(
            {key: [_detached(each, depth + 1) for each in values[:_MOST]] for key, values in entries}
        )
    if isinstance(value, Ref):
        preset = _detached(value.preset, depth + 1)
        return Ref(value.name, None, preset if isinstance(preset, Table) else None)
    return value
