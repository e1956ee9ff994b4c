"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from gradward import Event
from gradward._evidence import write_report
from tests.evidence.audit import logs
from tests.evidence.report.runs import NAMED, SUMMARY, guarded, named, observing, saving_in
from tests.streams import scaling
from tests.tools import need

SCREEN = {"width": 1280, "height": 720}
MARKUP = [
    "<img src=x onerror=alert(1)>",
    "</script><script>alert(1)</script>",
    "' onpointermove='alert(1)",
    '"><svg onload=alert(1)>',
    "{{ 7 * 7 }}&amp;\u202e\n" + "W" * 500,
]


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, timeout=60_000)


@pytest.fixture
def show(browser):
    """Opens a folder's report. Afterwards, the page must have fetched nothing and complained of nothing."""
    page, trouble = browser.new_page(viewport=SCREEN), []
    page.on("request", lambda request: request.url.endswith("report.html") or trouble.append(request.url))
    for kind in "console", "pageerror", "dialog":
        page.on(kind, lambda what: trouble.append(what))

    def open_report(folder, **options):
        page.goto(write_report(folder, **options).path.as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


def point_at(page, across, down):
    cells = page.locator("#cells")
    box = cells.bounding_box()
    cells.hover(position={"x": across * box["width"], "y": down * box["height"]})
    return page.inner_text("#cell")


def fits_the_first_screen(page):
    box = page.locator("#answers").bounding_box()
    wide = page.evaluate("document.documentElement.scrollWidth > innerWidth")
    return box["y"] + box["height"] <= SCREEN["height"] and not wide


def test_the_first_screen_answers_and_the_rest_shows_the_evidence(show, tmp_path):
    def before_step(guard, step):
        saving_in(tmp_path)(guard, step)
        guard.observe(loss=1 + 0.01 * (step % 3) + 50 * (step == 60), metric=0.9)

    guard = guarded(tmp_path, scaling(4, start=35), 100, before_step=before_step, action="watch")
    page, verdict = show(tmp_path), guard.named[4]
    assert fits_the_first_screen(page)
    assert page.locator(".answer").all_inner_texts() == [NAMED, "Worker 4", "Step 35", "Probably"]
    assert "30.pt" in page.inner_text("#advice")
    assert [point_at(page, (step + 0.5) / 100, 4.5 / 7) for step in (34, 35, 99)] == [
        "Worker 4, step 34: under 1.25 times the typical distance",
        "Worker 4, step 35: suspect",
        "Worker 4, step 99: named",
    ]
    assert page.locator("#curves figure").count() == 6
    loss = page.locator("[data-curve=loss] .plot")
    plot = loss.bounding_box()
    for mark, step in ("named", verdict.step), ("alarm", 60):
        at = loss.locator(f".mark.{mark}").bounding_box()["x"]
        assert 100 * (at - plot["x"]) / plot["width"] == pytest.approx(step, abs=0.5)
    assert verdict.reason[1:] in page.inner_text("#verdicts")
    assert "Unauthenticated." in page.inner_text("#log")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_only_an_authenticated_log_is_green(show, tmp_path):
    def green(page):
        colours = "all => all.map(each => getComputedStyle(each)).flatMap(s => [s.color, s.borderTopColor])"
        return page.locator("body *").evaluate_all(colours).count("rgb(27, 116, 67)")

    def before_step(guard, step):
        saving_in(tmp_path)(guard, step)
        observing(guard, step)

    guarded(run := tmp_path / "run", steps=20, before_step=before_step, heads_dir=tmp_path / "vault")
    page = show(run)
    assert green(page) == 0
    assert "unauthenticated" in page.inner_text("#attacked")
    assert green(show(run, heads=[tmp_path / "vault"])) > 0


def test_outliers_and_workers_left_out_are_on_the_first_screen(show, tmp_path):
    def fault(step, rows):
        rows[2] *= 1e7 if step % 100 == 20 else 1

    guard = guarded(tmp_path, fault, 200, before_step=observing)
    page = show(tmp_path)
    assert (guard.named, fits_the_first_screen(page)) == ({}, True)
    assert page.locator(".answer").all_inner_texts()[:3] == ["Possibly", "Nobody is named", "Step 20"]
    assert "worker 2 in 2 (up to " in page.inner_text("#left-out")
    assert "times as long as is typical (2 so far)" in page.inner_text("#advice")
    assert write_report(tmp_path).document()["left_out"] == guard.summary()["left_out"]


def test_markup_stays_text(show, tmp_path):
    folder = tmp_path / MARKUP[0]

    def note(guard, step):
        if step == 0:
            (folder / MARKUP[3]).touch()
            guard.note_checkpoint(folder / MARKUP[3])

    workers = [*MARKUP, *"abcdef"]
    attack = scaling(*range(5), start=3)
    guard = guarded(
        folder, attack, 30, workers, before_step=note, parameters={MARKUP[1]: 600}, action="watch"
    )
    assert list(guard.named) == MARKUP
    page = show(folder)
    assert page.evaluate("[document.images.length, document.scripts.length]") == [1, 1]
    assert page.locator("[onerror], [onload], [onpointermove]").count() == 0
    for row, name in enumerate(MARKUP[:4]):
        assert name in page.inner_text("#verdicts")
        assert point_at(page, 0.99, (row + 0.5) / 11) == f"Worker {name}, step 29: named"
    assert "{{ 7 * 7 }}&amp;\\u202e\\nWWW" in page.inner_text("#verdicts")
    assert page.inner_text("h1") == MARKUP[0]
    assert fits_the_first_screen(page)


def test_a_long_wide_run_makes_a_small_page_that_hides_no_single_step(show, tmp_path):
    n, steps = 256, 4096

    def step(number):
        distance = [100] * n
        distance[77] = 2000 if number == 3000 else 100
        return Event(
            "step", number, "", data={"distance": distance, "loss": 900.0 if number == 1234 else 1.0}
        )

    events = [*map(step, range(2000)), named(200, 1990, 2000), *map(step, range(2000, steps))]
    logs.write(tmp_path, events, first=logs.start(workers=list(range(n)), summary=SUMMARY))
    page = show(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 100_000
    assert page.locator("*").count() < 500
    assert point_at(page, 3004 / steps, 77.5 / n).startswith("Worker 77, steps 3,000 to 3,007: 10 times")
    assert page.locator("#heat .named").all_inner_texts() == ["200"]
    assert page.locator("[data-curve=loss] .level").all_inner_texts() == ["1", "10", "100", "1,000"]


def test_what_a_log_says_of_attestation_stays_text(tmp_path, show):
    log = logs.begin(tmp_path, first=logs.start(0, summary=SUMMARY))
    for at, markup in enumerate(MARKUP):
        data = dict.fromkeys(("method", "measurement", "firmware"), markup) | {
            "unchecked": [markup],
            "gpus": 7,
        }
        log.append(Event("attested", at, markup, (markup,), data))
        log.append(Event("attestation_failed", at, markup, (markup,), {"reason": f"attestation:{markup}"}))
    log.append(Event("attested", 9, "Of the last release.", ("old",), {"method": "tpm", "machine": None}))
    log.close(logs.END)
    page = show(tmp_path)
    rows = page.locator("#attestation tr").all_inner_texts()
    assert (len(rows), rows[1].count(MARKUP[0]), "tpm, from step 9" in rows[-1]) == (len(MARKUP) + 2, 5, True)
    assert page.locator("#attestation :is(img, svg, script)").count() == 0
