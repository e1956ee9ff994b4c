"""Every link, anchor and path in the manual leads somewhere, and every page can be reached."""

import re

import pytest

from tests.docs.pages import PAGES, ROOT, page, prose


def links(path):
    text = re.sub(r"`[^`\n]*`", "", prose(path))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", prose(path), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        return not exists(path.parent / name if name else path, anchor)

    assert list(filter(is_broken, links(path))) == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_no_two_headings_share_an_anchor(path):
    found = anchors(path)
    assert [anchor for anchor in found if found.count(anchor) > 1] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_files_that_a_page_mentions_exist(path):
    mentioned = re.findall(r"(?<![\w/])(?:src|tests|benchmarks|examples|models)/[\w./-]*\w", path.read_text())
    assert [name for name in mentioned if not (ROOT / name).exists()] == []


def test_the_pages_that_the_code_mentions_exist():
    folders = "src", "tests", "benchmarks", "examples", "deploy", "models", ".ci"
    files = [ROOT / ".gradward-ignore", *(path for name in folders for path in (ROOT / name).rglob("*"))]
    broken = [
        (path, name, anchor)
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
        for name, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", path.read_text("latin-1"))
        if not exists(ROOT / name, anchor)
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(page("README"))}
    assert set(PAGES) - listed == {page("README")}


def test_every_golden_file_is_listed_among_the_formats_and_no_other():
    listed = [ROOT / name for name in re.findall(r"`(tests/[^`]+)`", prose(page("formats")))]
    assert [path for path in listed if not path.exists()] == []
    golden = [path for path in ROOT.glob("tests/*/**/*-v[0-9]*") if "__pycache__" not in path.parts]
    assert [path for path in golden if not any(map(path.is_relative_to, listed))] == []
