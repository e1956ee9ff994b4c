"""Every link in the manual leads somewhere, and every page can be reached."""

import re
from collections import Counter

import pytest

from tests.docs.pages import PAGES, ROOT, page, prose


def links(path):
    text = re.sub(r"`[^`\n]*`", "", prose(path))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in target]


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", prose(path), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*slugs, *(f"{slug}-{repeat}" for slug, count in slugs.items() for repeat in range(1, count))}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, links(path))) == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in links(page("README"))}
    assert set(PAGES) - listed == {page("README")}


def test_every_golden_file_is_listed_among_the_formats_and_no_other():
    listed = [ROOT / name for name in re.findall(r"`(tests/[^`]+)`", prose(page("formats")))]
    assert [path for path in listed if not path.exists()] == []
    golden = [path for path in ROOT.glob("tests/*/**/*-v[0-9]*") if "__pycache__" not in path.parts]
    assert [path for path in golden if not any(map(path.is_relative_to, listed))] == []
