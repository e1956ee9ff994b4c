"""Evaluates expressions without running them, to the constants and names that they may stand for."""

import ast
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gradward._deploy.checker.context import UNKNOWN
from gradward._deploy.checker.python.symbols import Binding, Block, SymbolTable, latest

_DEEPEST, _MOST, _LONGEST_TEXT = 24, 12, 500
_SAME = {"str", "int", "bool", "torch.compile", "pathlib.Path", "urllib.request.Request", "sorted", "list"}
_SAME |= {"os.path.expanduser", "os.path.abspath", "os.fspath", "tqdm.tqdm"}
_WITH_DEFAULT = {"os.getenv", "os.environ.get"}


@dataclass(frozen=True)
class Ref:
    """An object known by its qualified name, such as `torch.load` or `requests.Session().get`."""

    name: str
    made: ast.Call | None = None
    preset: "Composite | None" = None  # Keywords from `functools.partial`.


@dataclass(frozen=True, eq=False)
class Composite:
    """A dict, or a list whose items are under the key None."""

    entries: "dict[object, list[Value]]" = field(default_factory=dict)


Value = Ref | Composite | str | int | float | None  # The text UNKNOWN is a value that could be anything.
Link = Callable[[Ref], list[Value]]


class Evaluator:
    """Works out the possible values of a module's expressions. `link` resolves a name in other modules."""

    def __init__(self, symbols: SymbolTable, link: Link) -> None:
        self.symbols, self._link, self._depth = symbols, link, 0
        self._known: dict[ast.AST, list[Value]] = {}

    def of(self, node: ast.AST, block: Block) -> list[Value]:
        if node not in self._known:
            if self._depth > _DEEPEST:
                return [UNKNOWN]
            self._known[node] = [UNKNOWN]  # For an expression that depends on itself.
            self._depth += 1
            self._known[node] = _distinct(self._evaluate(node, block))
            self._depth -= 1
        return self._known[node]

    def names(self, node: ast.AST, block: Block) -> set[str]:
        return {value.name for value in self.of(node, block) if isinstance(value, Ref)}

    def texts(self, node: ast.AST, block: Block) -> list[str]:
        found = self.of(node, block)
        return [str(each) if isinstance(each, str | int) else UNKNOWN for each in found]

    def keywords(self, call: ast.Call, block: Block) -> Composite:
        """A call's keywords, with those of a partial and of `**`. The key UNKNOWN marks unknown ones."""
        found: dict[object, list[Value]] = {}
        for callee in self.of(call.func, block):
            if isinstance(callee, Ref) and callee.preset:
                found |= callee.preset.entries
        for each in call.keywords:
            values = self.of(each.value, block)
            if each.arg:
                found[each.arg] = values
            for value in () if each.arg else values:
                found |= value.entries if isinstance(value, Composite) else {UNKNOWN: []}
        return Composite(found)

    def exports(self) -> dict[str, list[Value]]:
        """What other modules can import. No syntax tree is kept alive by it."""
        return {
            name: [_detached(value) for value in _distinct(self._bound(latest(bindings, ())))]
            for name, bindings in self.symbols.top.bindings.items()
        }

    def _evaluate(self, node: ast.AST, block: Block) -> Iterable[Value]:
        match node:
            case ast.Constant(value=int() as number) if number >= 2**64:
                return [UNKNOWN]
            case ast.Constant(value=str() | int() | float() | None as value):
                return [value[:_LONGEST_TEXT] if isinstance(value, str) else value]
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as number)) if number < 2**64:
                return [-number]
            case ast.Name():
                return self._named(node, block)
            case ast.Attribute():
                return self._attribute(node, block)
            case ast.Call():
                return self._called(node, block)
            case ast.ClassDef() if any(getattr(part, "name", "") == "find_class" for part in node.body):
                return [Ref(f"class {node.name}")]  # An unpickler that decides for itself what may be loaded.
            case ast.ClassDef():
                bases = (value for base in node.bases for value in self.of(base, block))
                return [Ref(f"class {node.name}"), *bases]
            case ast.IfExp():
                return [*self.of(node.body, block), *self.of(node.orelse, block)]
            case ast.BoolOp(op=ast.Or()):
                return [value for part in node.values for value in self.of(part, block)]
            case ast.NamedExpr() | ast.FormattedValue() | ast.Await():
                return self.of(node.value, block)
            case ast.JoinedStr():
                return self._joined(node.values, block, "")
            case ast.BinOp(op=ast.Add() | ast.Div()):
                return self._joined([node.left, node.right], block, "/" * isinstance(node.op, ast.Div))
            case ast.BinOp(op=ast.Mod()):
                return [re.sub(r"%[\d.]*[sdr]", UNKNOWN, text) for text in self.texts(node.left, block)]
            case ast.List() | ast.Tuple() | ast.Set():
                return [
                    Composite({None: [value for item in node.elts[:64] for value in self.of(item, block)]})
                ]
            case ast.Dict():
                return [self._table(zip(node.keys[:256], node.values, strict=False), block)]
            case ast.Subscript():
                keys = self.of(node.slice, block)
                return [value for table in self.of(node.value, block) for value in _items(table, keys)]
        return [UNKNOWN]

    def _named(self, node: ast.Name, block: Block) -> Iterator[Value]:
        if not (bindings := self.symbols.visible(node, block)):
            for base in self.symbols.stars:
                yield from self._link(Ref(f"{base}.{node.id}"))
            yield Ref(node.id)
        for value in self._bound(bindings):
            if isinstance(value, Composite):
                added = self.symbols.items.get(node.id, [])[:64]
                pairs = [(key, each.value) for key, each in added if each.block.scope is block.scope]
                value = Composite(value.entries | self._table(pairs, block).entries)
            yield value

    def _bound(self, bindings: Iterable[Binding]) -> Iterator[Value]:
        for value, block, _, iterates, _ in bindings:
            if isinstance(value, str):
                yield from self._link(Ref(value))
            elif value is None:
                yield UNKNOWN
            else:
                for found in self.of(value, block):
                    yield from _items(found, [UNKNOWN]) if iterates else [found]

    def _attribute(self, node: ast.Attribute, block: Block) -> Iterator[Value]:
        attributes = self.symbols.attributes
        if isinstance(node.value, ast.Name) and node.value.id in ("self", "cls"):
            yield from self._bound(attributes.get(node.attr, [])[:_MOST])
            yield UNKNOWN
            return
        for owner in self.of(node.value, block):
            if isinstance(owner, Ref) and owner.name.startswith("class "):
                yield from self._bound(attributes.get(node.attr, [])[:_MOST])
            yield from self._link(Ref(f"{owner.name}.{node.attr}")) if isinstance(owner, Ref) else [UNKNOWN]
        if re.search(
            r"args|opts?|config|cfg|flags", getattr(node.value, "id", getattr(node.value, "attr", ""))
        ):
            yield from self._bound(attributes.get(f"--{node.attr}", [])[:_MOST])

    def _called(self, call: ast.Call, block: Block) -> Iterator[Value]:
        given = call.args
        if isinstance(call.func, ast.Attribute) and call.func.attr == "format":
            yield from (re.sub(r"\{[^{}]*\}", UNKNOWN, text) for text in self.texts(call.func.value, block))
            return
        for callee in self.of(call.func, block):
            name = callee.name if isinstance(callee, Ref) else UNKNOWN
            if (name in _SAME and given) or (
                name == "gradward.Rule" and len(given) == 1 and not call.keywords
            ):
                yield from self.of(given[0], block)
            elif name in _WITH_DEFAULT and len(given) > 1:
                yield from (UNKNOWN, *self.of(given[1], block))
            elif name in ("os.path.join", "urllib.parse.urljoin"):
                yield from self._joined(given, block, "/")
            elif name == "tempfile.gettempdir":
                yield "/tmp"
            elif name in ("importlib.import_module", "__import__") and given:
                yield from map(Ref, self.texts(given[0], block))
            elif name == "getattr" and len(given) > 1:
                pairs = itertools.product(sorted(self.names(given[0], block)), self.texts(given[1], block))
                yield from _distinct(Ref(f"{owner}.{attribute}") for owner, attribute in pairs)
            elif name == "functools.partial" and given:
                yield from (
                    Ref(each, None, self.keywords(call, block)) for each in self.names(given[0], block)
                )
            elif name == "dict":
                yield self.keywords(call, block)
            else:
                yield UNKNOWN if name == UNKNOWN else Ref(f"{name}()", call)

    def _joined(self, parts: Iterable[ast.expr], block: Block, between: str) -> list[Value]:
        choices = itertools.product(*(self.texts(part, block) for part in parts))
        joined = (between.join(choice)[:_LONGEST_TEXT] for choice in itertools.islice(choices, _MOST))
        return [text if text.strip(UNKNOWN + between) else UNKNOWN for text in joined]

    def _table(self, pairs: Iterable[tuple[ast.expr | None, object]], block: Block) -> Composite:
        entries: dict[object, list[Value]] = {}
        for key, node in pairs:
            values: list[Value] = self.of(node, block) if isinstance(node, ast.expr) else [UNKNOWN]
            for value in values if key is None else ():
                entries |= value.entries if isinstance(value, Composite) else {UNKNOWN: []}
            if key is not None:
                entries[self.texts(key, block)[0]] = values
        return Composite(entries)


def _items(table: Value, keys: list[Value]) -> list[Value]:
    if not isinstance(table, Composite):
        return [UNKNOWN]
    if None in table.entries or not all(isinstance(key, str) and key != UNKNOWN for key in keys):
        return [value for values in table.entries.values() for value in values]
    return [value for key in keys for value in table.entries.get(key, [UNKNOWN])]


def _distinct(values: Iterable[Value]) -> list[Value]:
    found = {(type(value), value): value for value in itertools.islice(values, 256)}
    return list(found.values())[:_MOST] or [UNKNOWN]


def _detached(value: Value, depth: int = 0) -> Value:
    if isinstance(value, Composite):
        entries = value.entries.items() if depth < 2 else ()
        return Composite(
            {key: [_detached(each, depth + 1) for each in values[:_MOST]] for key, values in entries}
        )
    if isinstance(value, Ref):
        preset = _detached(value.preset, depth + 1)
        return Ref(value.name, None, preset if isinstance(preset, Composite) else None)
    return value
