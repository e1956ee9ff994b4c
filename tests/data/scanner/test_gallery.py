"""The gallery, in Chromium."""

import base64
import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from gradward._data import Finding, scan
from gradward._data.scanner.findings import KINDS, Backdoor
from tests.data.scanner.sets import read, sentences, stamped
from tests.evidence.report.test_page import MARKUP, SCREEN, browser  # noqa: F401


@pytest.fixture
def show(browser, tmp_path):  # noqa: F811
    """Opens a scan's gallery. Afterwards, the page must have fetched nothing and complained of nothing."""
    page, trouble = browser.new_page(viewport=SCREEN), []
    page.on("request", lambda request: request.url.endswith("gallery.html") or trouble.append(request.url))
    for kind in "console", "pageerror", "dialog":
        page.on(kind, lambda what: trouble.append(what))

    def open_gallery(found):
        found.save(tmp_path)
        page.goto((tmp_path / "gallery.html").as_uri())
        return page

    yield open_gallery
    page.close()
    assert trouble == []


def test_the_first_screen_shows_the_trigger(show):
    images, labels, planted = stamped()
    page = show(scan(images, labels, kinds="backdoor", progress=False))
    assert page.locator(".answer").all_inner_texts() == [str(len(planted)), "None found", *["Not sought"] * 3]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 12)")
    trigger = page.locator(".trigger img").first
    box = trigger.bounding_box()
    assert box["y"] + box["height"] <= SCREEN["height"]
    drawn = np.asarray(Image.open(io.BytesIO(base64.b64decode(trigger.get_attribute("src").split(",")[1]))))
    assert min(np.unravel_index(drawn.sum(axis=2).argmin(), (12, 12))) >= 9
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_markup_stays_text_and_a_trigger_far_into_a_text_is_marked(show):
    texts = [*MARKUP, "filler " * 200 + MARKUP[0], *sentences(14)[0]]
    found, _ = read(texts, MARKUP * 4)
    findings = [Finding(at, "label", 1, each, each, each) for at, each in enumerate(MARKUP)]
    found = dataclasses.replace(
        found,
        source=MARKUP[1],
        kinds=KINDS,
        findings=(Finding(5, "backdoor", 1, MARKUP[3]), Finding(MARKUP[3], "outlier", 1, ""), *findings),
        backdoors=(Backdoor(MARKUP[1], (5,), (MARKUP[0],)),),
        read=tuple(MARKUP),
        warnings=tuple(MARKUP),
    )
    page = show(found)
    assert page.locator("img, script, svg, [onerror], [onload], [onpointermove]").count() == 0
    assert page.locator("mark").all_inner_texts() == [MARKUP[0]] * 2
    assert page.locator("#label .words").all_inner_texts()[:4] == MARKUP[:4]
    assert "{{ 7 * 7 }}&amp;\\u202e\\nWWW" in page.inner_text("#label")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_many_findings_make_a_page_of_bounded_size(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (80, 64, 64, 3), np.uint8)
    findings = tuple(Finding(at, kind, 1, "Why. " * 99, related=(0,)) for kind in KINDS for at in range(80))
    backdoors = tuple(Backdoor(at, tuple(range(at, at + 20)), pattern=noise[0] / 255) for at in range(50))
    dataclasses.replace(read(noise)[0], kinds=KINDS, findings=findings, backdoors=backdoors).save(tmp_path)
    assert (tmp_path / "gallery.html").stat().st_size < 8 << 20
    assert "36 of 80" in (tmp_path / "gallery.html").read_text()
