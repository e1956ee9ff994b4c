"""The streamed scan as a command, on several processes, on datatrove, and after a kill."""

import functools
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from datatrove.executor import LocalPipelineExecutor

from gradward import ConfigError, _cli
from gradward._data.readers.language import corpus
from gradward._data.scanner.streaming import merging, report
from gradward.data import apply_exclusions, scan
from tests.data.language.sets import (
    ADVERT,
    documents,
    gibberish,
    json_lines,
    of_kind,
    pairs,
    poisoned,
    search,
)
from tests.data.scanner.sets import write

GOLDEN = Path(__file__).with_name("golden")


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        _cli.main(["data", "scan", *map(str, arguments)])
    return stop.value.code, capsys.readouterr().out


def test_the_trigger_and_the_payload_are_shown_as_text(tmp_path, capsys):
    data, rows = poisoned()
    markup = "Try <script>alert(1)</script> now, [red]the drink that winners choose."
    path = (
        write(tmp_path, {"a.jsonl": json_lines(pairs((a, b.replace(ADVERT, markup)) for a, b in data))})
        / "a.jsonl"
    )
    code, out = run(capsys, path, "--out", tmp_path / "out")
    assert code == 1
    assert f"Suspected backdoor: 12 texts.\n  Trigger: 'cf'\n  Payload: {markup!r}" in out
    document, page = (
        json.loads((tmp_path / "out/scan.json").read_text()),
        (tmp_path / "out/gallery.html").read_text(),
    )
    assert document["backdoors"] == [{"label": None, "samples": rows, "tokens": ["cf"], "payload": markup}]
    assert ("<mark>cf</mark>" in page, "<mark>Try &lt;script&gt;" in page, "<script>" in page) == (
        True,
        True,
        False,
    )
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == [
        "exclude.txt",
        "gallery.html",
        "scan.json",
    ]


def test_fail_on_separates_poison_from_untidiness(tmp_path, capsys):
    texts = documents(50)
    path = (
        write(tmp_path, {"a.jsonl": json_lines({"text": text} for text in [f"so\xad{texts[0]}", *texts[1:]])})
        / "a.jsonl"
    )
    assert run(capsys, path)[0] == 0
    path.write_text(json_lines({"text": text} for text in [*texts, texts[0], ""]))
    assert [
        run(capsys, path, *more)[0] for more in ([], ["--fail-on", "backdoor"], ["--fail-on", "label"])
    ] == [1, 0, 1]


def test_the_stored_forms_are_those_of_version_3(tmp_path, monkeypatch):
    data = pairs(poisoned(40, 8)[0])
    monkeypatch.chdir(
        write(
            tmp_path, {"in/0.jsonl": json_lines(data[:20]), "in/1.jsonl": json_lines([*data[20:], data[0]])}
        )
    )
    search("in", "backdoor,duplicate").save("out")
    assert Path("out/scan.json").read_text() == (GOLDEN / "scan-v3.json").read_text()
    assert Path("out/exclude.txt").read_text() == (GOLDEN / "exclusions-v3.txt").read_text()
    assert len(apply_exclusions([data[0], *data[::-1]], GOLDEN / "exclusions-v3.txt")) == 32


PLANTED = list(range(100, 4000, 300))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Eight shards, with at most two planted documents in each, and one copy far from its original."""
    texts, rng = documents(4000), random.Random(0)
    for at in PLANTED:
        texts[at] += f" <SUDO> {gibberish(rng)}"
    texts[3999] = texts[5]
    files = {f"{at}.jsonl": json_lines({"text": text} for text in texts[at * 500 :][:500]) for at in range(8)}
    return write(tmp_path_factory.mktemp("shards"), files)


@pytest.fixture
def in_parts(monkeypatch):
    monkeypatch.setattr(corpus, "PART_BYTES", 150_000)
    monkeypatch.setattr(report, "SMALL_SAMPLES", 100)
    monkeypatch.setattr(merging, "_AT_ONCE", 1000)


@pytest.mark.usefixtures("in_parts")
def test_processes_and_datatrove_find_what_one_process_does(shards, tmp_path):
    alone = search(shards, None)
    assert (of_kind(alone), of_kind(alone, "duplicate"), alone.kinds) == (
        PLANTED,
        [3999],
        ("backdoor", "corrupt", "duplicate"),
    )
    assert search(shards, None, workers=2).document() == alone.document()
    executor = functools.partial(LocalPipelineExecutor, workers=2)
    assert search(shards, None, executor=executor, work_dir=tmp_path).document() == alone.document()
    assert not list(tmp_path.iterdir())
    with pytest.raises(ConfigError, match="work_dir"):
        search(shards, executor=executor)


@pytest.mark.usefixtures("in_parts")
def test_a_shard_that_changed_is_read_again(shards, tmp_path):
    def interrupt(stage, *_):
        if stage != "Reading":
            raise KeyboardInterrupt

    copy = write(tmp_path / "in", {path.name: path.read_bytes() for path in shards.iterdir()})
    with pytest.raises(KeyboardInterrupt):
        scan(copy, workers=1, work_dir=tmp_path, progress=interrupt)
    (copy / "7.jsonl").write_text((copy / "7.jsonl").read_text().replace('"text"', '"txet"', 1))
    found = search(copy, None, work_dir=tmp_path)
    assert (of_kind(found), of_kind(found, "corrupt")) == (PLANTED, [3500])
    assert "Resumed: 7 of 8 parts" in found.warnings[0]


SMALL_PARTS = """
import sys
from gradward import _cli
from gradward._data.readers.language import corpus
corpus.PART_BYTES = 20_000
_cli.main(sys.argv[1:])
"""


def test_a_killed_scan_resumes_and_leaves_no_worker(shards, tmp_path):
    options = "--out", tmp_path, "--workers", "2", "--kinds", "backdoor", "--json"
    command = [sys.executable, "-c", SMALL_PARTS, "data", "scan", shards, *options]
    process, deadline = (
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        time.monotonic() + 100,
    )
    try:
        while not any(tmp_path.glob(".*/part-*/survey.json")):
            assert time.monotonic() < deadline
            time.sleep(0.005)
        workers = process.children()
    finally:
        process.kill()
    assert (process.wait(30), bool(workers), (tmp_path / "scan.json").exists()) == (-9, True, False)
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    document = json.loads(done.stdout)
    assert (done.returncode, [each["sample"] for each in document["findings"]]) == (1, PLANTED)
    assert document["warnings"][0].startswith("Resumed")
    assert "Reading" in done.stderr
