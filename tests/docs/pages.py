"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)


def page(name):
    return next(each for each in PAGES if each.stem == name)


def blocks(path, *languages):
    found = _BLOCK.findall(path.read_text())
    return [re.sub(f"(?m)^{indent}", "", text) for indent, language, text in found if language in languages]


def prose(path):
    return _BLOCK.sub("", path.read_text())


def examples(*words):
    """The Python examples that hold one of `words`, or with none given, all."""
    found = [each for path in PAGES for each in blocks(path, "python")]
    return [each for each in found if not words or any(word in each for word in words)]
