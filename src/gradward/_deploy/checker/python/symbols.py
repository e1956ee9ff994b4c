"""Where each name in a module is bound, and which of those bindings a use can see."""

import ast
from dataclasses import dataclass, field
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_MOST_BINDINGS = 16


@dataclass(eq=False)
class Scope:
    """The names that a module, class or function binds."""

    parent: "Scope | None" = None
    node: ast.AST | None = None
    bindings: "dict[str, list[Binding]]" = field(default_factory=dict)

    @property
    def function(self) -> str | None:
        """The plain top-level function that this is in, which runs only if something names it."""
        scope = self
        while scope.parent and scope.parent.parent:
            scope = scope.parent
        node = scope.node
        return node.name if isinstance(node, ast.FunctionDef) and not node.decorator_list else None


class Block(NamedTuple):
    """Where a statement stands: its scope, and the branches and loops that enclose it within that scope."""

    scope: Scope
    branches: tuple[int, ...]


class Binding(NamedTuple):
    """One assignment, import, definition or parameter that gives a name a value."""

    value: ast.AST | str | None  # An expression or a definition; the name of what is imported; or unknown.
    block: Block
    end: tuple[int, int]
    iterates: bool = False  # The name takes the value's items, as in a `for`.
    maybe: bool = False  # A parameter's default, or what one caller passes.


class SymbolTable:
    """A module's bindings, calls and imports, from one pass. Branches that can never run are left out."""

    def __init__(self, tree: ast.Module, package: str) -> None:
        self.top, self._package = Scope(), package
        self.calls: list[tuple[ast.Call, Block]] = []
        self.stores: list[tuple[ast.expr, ast.expr, Block]] = []  # Into attributes and items.
        self.strided: list[tuple[ast.expr, ast.expr, ast.expr]] = []  # Node, offset and stride.
        self.attributes: dict[str, list[Binding]] = {}  # Of `self`, and argparse's defaults as `--name`.
        self.items: dict[str, list[tuple[ast.expr, Binding]]] = {}  # Keys put into a named dict.
        self.stars: list[str] = []
        self.imports: set[str] = set()
        self.used: set[str] = set()
        self._functions: dict[str, list[tuple[list[str], Scope]]] = {}
        stack: list[tuple[ast.AST, Block]] = [(tree, Block(self.top, ()))]
        while stack:
            node, block = stack.pop()
            if type(node) is ast.Name:
                self.used.add(node.id)
            elif type(node) is not ast.Constant:
                self._note(node, block)
                stack += reversed(self._children(node, block))
        for call, block in self.calls:
            self._pass_arguments(call, block)

    def visible(self, name: ast.Name, block: Block) -> list[Binding]:
        """The bindings that may give `name` its value at this use."""
        scope: Scope | None = block.scope
        while scope is not None:
            found = scope.bindings.get(name.id, [])
            if found and scope is block.scope:
                earlier = [each for each in found if each.end <= (name.lineno, name.col_offset)]
                return (
                    latest(earlier, block.branches)
                    or [each for each in found if each.iterates][:_MOST_BINDINGS]
                )
            if found and not isinstance(scope.node, ast.ClassDef):
                return latest(found, ())
            scope = scope.parent
        return []

    def _children(self, node: ast.AST, block: Block) -> list[tuple[ast.AST, Block]]:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            inner = Block(Scope(block.scope, node), ())
            if not isinstance(node, ast.ClassDef):
                self._parameters(node.args, block, inner)
                names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                names = [name for name in names if name not in ("self", "cls")]
                self._functions.setdefault(getattr(node, "name", ""), []).append((names, inner.scope))
            body = node.body if isinstance(node.body, list) else [node.body]
            outer = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]
            outer = [child for child in outer if child is not node.body]
            return [*((child, block) for child in outer), *((child, inner) for child in body)]
        if isinstance(node, ast.If) and isinstance(node.test, ast.Constant):
            return [(child, block) for child in (node.body if node.test.value else node.orelse)]
        children: list[tuple[ast.AST, Block]] = []
        for name in node._fields:
            value = getattr(node, name, None)
            if isinstance(value, list):
                branch = name in ("body", "orelse") and not isinstance(node, ast.Module | ast.With)
                within = Block(block.scope, (*block.branches, id(value))) if branch else block
                children += [(child, within) for child in value if isinstance(child, ast.AST)]
            elif isinstance(value, ast.AST) and name != "ctx":
                children.append((value, block))
        return children

    def _parameters(self, given: ast.arguments, outer: Block, inner: Block) -> None:
        plain = [*given.posonlyargs, *given.args]
        defaults = dict(zip(reversed(plain), reversed(given.defaults), strict=False))
        defaults |= {
            key: value for key, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value
        }
        for parameter in filter(None, (*plain, *given.kwonlyargs, given.vararg, given.kwarg)):
            found = inner.scope.bindings[parameter.arg] = [Binding(None, inner, (0, 0))]
            if parameter in defaults:
                found.append(Binding(defaults[parameter], outer, (0, 0), maybe=True))

    def _pass_arguments(self, call: ast.Call, block: Block) -> None:
        """Bind a call's arguments to the parameters of this module's function, if its name is unique."""
        match call.func:
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="self"), attr=name):
                known = self._functions.get(name, [])
            case _:
                return
        for names, scope in known if len(known) == 1 else ():
            for key, value in (
                *zip(names, call.args, strict=False),
                *((k.arg, k.value) for k in call.keywords),
            ):
                found = scope.bindings.get(key or "", [])
                if 0 < len(found) < _MOST_BINDINGS // 2 and found[0].end == (0, 0):
                    found.insert(1, Binding(value, block, (0, 0), maybe=True))

    def _note(self, node: ast.AST, block: Block) -> None:
        match node:
            case ast.Attribute():
                self.used.add(node.attr)
            case ast.Call():
                self.calls.append((node, block))
                self._note_call(node, block)
            case ast.Assign():
                for target in node.targets:
                    self._bind(target, node.value, block, node)
            case ast.AnnAssign(value=ast.expr() as value) | ast.NamedExpr(value=value):
                self._bind(node.target, value, block, node)
            case ast.withitem(optional_vars=ast.expr() as target):
                self._bind(target, node.context_expr, block, target)
            case ast.For() | ast.comprehension():
                self._bind(node.target, node.iter, block, node.iter, iterates=True)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._bind(ast.Name(node.name), node, block, node)
            case ast.Import() | ast.ImportFrom():
                self._note_import(node, block)
            case (
                ast.Slice(lower=ast.expr() as offset, step=ast.expr() as n)
                | ast.Compare(left=ast.BinOp(op=ast.Mod(), right=n), comparators=[offset])
                | ast.Subscript(
                    value=ast.Call(func=ast.Attribute(attr="array_split"), args=[_, n]), slice=offset
                )
            ):
                self.strided.append((node, offset, n))

    def _note_import(self, node: ast.Import | ast.ImportFrom, block: Block) -> None:
        base = ""
        if isinstance(node, ast.ImportFrom):
            parents = self._package.split(".")
            above = parents[: max(len(parents) - node.level + 1, 0)] if node.level else []
            base = ".".join(filter(None, (*above, node.module)))
        for alias in node.names:
            if alias.name == "*":
                self.stars.append(base)
                self.imports.add(base)
                continue
            whole = f"{base}.{alias.name}".lstrip(".")
            self.imports.add(whole)
            if alias.asname:
                self.used.add(alias.name)
            name = alias.asname or alias.name.partition(".")[0]
            self._bind(ast.Name(name), whole if alias.asname or base else name, block, node)

    def _note_call(self, call: ast.Call, block: Block) -> None:
        match call:
            case ast.Call(args=[*_, offset, _, n]) if last_name(call) in ("range", "arange", "islice"):
                self.strided.append((call, offset, n))
            case ast.Call(func=ast.Attribute(attr="add_argument")):
                default = next((each.value for each in call.keywords if each.arg == "default"), None)
                for flag in call.args if default else ():
                    if isinstance(flag, ast.Constant) and str(flag.value).startswith("--"):
                        name = "--" + str(flag.value)[2:].replace("-", "_")
                        self.attributes.setdefault(name, []).append(Binding(default, block, (0, 0)))
            case ast.Call(func=ast.Attribute(attr="update", value=ast.Name(id=name))):
                for each in call.keywords:
                    binding = Binding(each.value, block, (0, 0))
                    self.items.setdefault(name, []).append((ast.Constant(each.arg), binding))

    def _bind(
        self,
        target: ast.expr,
        value: ast.AST | str | None,
        block: Block,
        whole: ast.AST,
        iterates: bool = False,
    ) -> None:
        end = getattr(whole, "end_lineno", 0), getattr(whole, "end_col_offset", 0)
        binding = Binding(value, block, end, iterates)
        match target:
            case ast.Name():
                block.scope.bindings.setdefault(target.id, []).append(binding)
                if isinstance(block.scope.node, ast.ClassDef) and isinstance(value, ast.expr):
                    self.attributes.setdefault(target.id, []).append(binding)
            case ast.Tuple() | ast.List():
                paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts) and not iterates
                for at, part in enumerate(target.elts):
                    self._bind(
                        part,
                        value.elts[at] if paired and isinstance(value, ast.Tuple) else None,
                        block,
                        whole,
                    )
            case ast.Attribute(value=ast.Name(id="self")):
                self.attributes.setdefault(target.attr, []).append(binding)
            case ast.Subscript(value=ast.Name(id=name)):
                self.items.setdefault(name, []).append((target.slice, binding))
        if isinstance(target, ast.Attribute | ast.Subscript) and isinstance(value, ast.expr):
            self.stores.append((target, value, block))


def last_name(node: object) -> str:
    """The last word of a name, an attribute or a call, as typed."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", getattr(node, "id", "")))


def latest(bindings: list[Binding], branches: tuple[int, ...]) -> list[Binding]:
    """The last binding that is sure to have happened on the way into `branches`, and those after it."""
    found = []
    for binding in reversed(bindings[-_MOST_BINDINGS:]):
        found.append(binding)
        if not binding.maybe and binding.block.branches == branches[: len(binding.block.branches)]:
            break
    return found
