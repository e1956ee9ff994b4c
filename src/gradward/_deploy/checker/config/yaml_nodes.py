"""YAML with line numbers. No tag is ever constructed, and no alias is copied."""

from collections.abc import Iterator

import yaml

from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.sources import UnreadableError

_MOST_NODES = 300_000


class YamlNode:
    """A YAML value with its location. A missing one is falsy, so that a lookup needs no checks."""

    def __init__(self, node: yaml.Node | None, file: str, line: int) -> None:
        self._node, self.location = node, Location(file, line)

    def __bool__(self) -> bool:
        return self._node is not None and not self._node.tag.endswith(":null")

    def __getitem__(self, key: str) -> "YamlNode":
        found = self.fields().get(key)
        return YamlNode(None, self._file, self.location.line or 1) if found is None else found

    def __iter__(self) -> Iterator["YamlNode"]:
        if isinstance(self._node, yaml.SequenceNode):
            yield from (YamlNode(item, self._file, item.start_mark.line + 1) for item in self._node.value)

    @property
    def _file(self) -> str:
        return self.location.file or ""

    @property
    def text(self) -> str:
        return str(self._node.value).strip() if self and isinstance(self._node, yaml.ScalarNode) else ""

    @property
    def first_line(self) -> int:
        """The line on which the text begins. In a block scalar that is the one after `|` or `>`."""
        if not isinstance(self._node, yaml.ScalarNode):
            return self.location.line or 1
        return self._node.start_mark.line + 1 + (self._node.style in ("|", ">"))

    @property
    def is_true(self) -> bool:
        return self.text.lower() in ("true", "yes", "on", "y")

    def fields(self) -> dict[str, "YamlNode"]:
        """A mapping's values, including merged ones, each with the location of its key."""
        merged: dict[str, YamlNode] = {}
        own = {}
        for key, value in self._node.value if isinstance(self._node, yaml.MappingNode) else ():
            child = YamlNode(value, self._file, key.start_mark.line + 1)
            if key.tag.endswith(":merge"):
                for part in [*child] or [child]:
                    merged = part.fields() | merged
            elif isinstance(key, yaml.ScalarNode):
                own[key.value] = child
        return merged | own

    def descendants(self) -> Iterator["YamlNode"]:
        yield self
        for child in (*self.fields().values(), *self):
            yield from child.descendants()


def parse_documents(text: str, file: str) -> list[YamlNode]:
    try:
        # The C loader is faster, but deep nesting overflows its stack.
        roots = list(yaml.compose_all(text, yaml.SafeLoader))
        sizes: dict[int, int] = {}
        if sum(_size(root, sizes) for root in roots) > _MOST_NODES:
            raise UnreadableError(f"with its aliases it has over {_MOST_NODES:,} values")
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise UnreadableError("it is not valid YAML", mark.line + 1 if mark else None) from None
    except RecursionError:
        raise UnreadableError("it is nested too deeply, or contains itself") from None
    return [YamlNode(root, file, root.start_mark.line + 1) for root in roots]


def _size(node: yaml.Node, known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if id(node) not in known:
        mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if mapping else node.value
        known[id(node)] = 1 + sum(_size(child, known) for child in children)
    return known[id(node)]
