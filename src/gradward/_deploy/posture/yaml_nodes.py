"""YAML with line numbers. No tag is ever constructed, and no alias is copied."""

from collections.abc import Iterator

import yaml

from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.walk import Unreadable

_MOST_NODES = 300_000


class Node:
    """A value, or the lack of one, so that a path through a malformed file needs no checks."""

    def __init__(self, node: yaml.Node | None, file: str, line: int) -> None:
        self._node, self.place = node, Place(file, line)

    def __bool__(self) -> bool:
        return self._node is not None and not self._node.tag.endswith(":null")

    def __getitem__(self, key: str) -> "Node":
        found = self.fields().get(key)
        return Node(None, self._file, self.place.line or 1) if found is None else found

    def __iter__(self) -> Iterator["Node"]:
        if isinstance(self._node, yaml.SequenceNode):
            yield from (Node(item, self._file, item.start_mark.line + 1) for item in self._node.value)

    @property
    def _file(self) -> str:
        return self.place.file or ""

    @property
    def text(self) -> str:
        return str(self._node.value).strip() if self and isinstance(self._node, yaml.ScalarNode) else ""

    @property
    def first_line(self) -> int:
        """Of the text, which in a block begins under its mark."""
        if not isinstance(self._node, yaml.ScalarNode):
            return self.place.line or 1
        return self._node.start_mark.line + 1 + (self._node.style in ("|", ">"))

    @property
    def is_true(self) -> bool:
        return self.text.lower() in ("true", "yes", "on", "y")

    def fields(self) -> dict[str, "Node"]:
        """Each is placed at its key. Merged ones are included."""
        merged: dict[str, Node] = {}
        own = {}
        for key, value in self._node.value if isinstance(self._node, yaml.MappingNode) else ():
            child = Node(value, self._file, key.start_mark.line + 1)
            if key.tag.endswith(":merge"):
                for part in [*child] or [child]:
                    merged = part.fields() | merged
            elif isinstance(key, yaml.ScalarNode):
                own[key.value] = child
        return merged | own

    def descendants(self) -> Iterator["Node"]:
        yield self
        for child in (*self.fields().values(), *self):
            yield from child.descendants()


def documents(text: str, file: str) -> list[Node]:
    try:
        # The C loader is faster, but deep nesting overflows its stack.
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
        sizes: dict[int, int] = {}
        if sum(_size(root, sizes) for root in roots) > _MOST_NODES:
            raise Unreadable(f"with its aliases it has over {_MOST_NODES:,} values")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise Unreadable("it is not valid YAML", mark.line + 1 if mark else None) from None
    except RecursionError:
        raise Unreadable("it is nested too deeply, or contains itself") from None
    return [Node(root, file, root.start_mark.line + 1) for root in roots]


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if id(node) not in known:
        mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if mapping else node.value
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]
