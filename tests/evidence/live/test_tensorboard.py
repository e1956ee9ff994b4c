"""The event files, as TensorBoard's own reader and page show them."""

import html
import math
import re
import subprocess
import sys
import textwrap

import pytest
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradward import Event, live
from tests.evidence.live.samples import DEADLINE, HOSTILE, named, scalars, start, step, until


def texts(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        (tag.removeprefix("gradward/events/"), each.step): each.tensor_proto.string_val[0]
        for tag in reader.PluginTagToContent("text")
        for each in reader.Tensors(tag)
    }


def test_scalars_and_texts(deliver, tmp_path, troubles):
    first = step(0, loss=2.5, lr=0.5, mean=-0.5, variance=4.0)
    second = step(1, (3, 4), norm=math.inf, spread=1e300, distance=[None] * 5)
    metric = Event("metric", 2, "", data={"value": 0.75})
    deliver(live.TensorBoard(tmp_path / "a" / "b"), start(), first, second, named(3, 2), named(4, 2), metric)
    assert scalars(tmp_path / "a" / "b") == {
        "gradient_norm": [(0, 1.5), (1, math.inf)],
        "gradient_spread": [(0, 0.25), (1, math.inf)],
        "gradient_mean": [(0, -0.5)],
        "gradient_variance": [(0, 4.0)],
        "loss": [(0, 2.5)],
        "learning_rate": [(0, 0.5)],
        "largest_distance_ratio": [(0, 9.5)],
        "left_out_workers": [(0, 0), (1, 2)],
        "named_workers": [(0, 0), (1, 0), (2, 1), (2, 2)],
        "metric": [(2, 0.75)],
    }
    assert texts(tmp_path / "a" / "b") == {
        ("start", 0): b"<p>The guard is on.</p>",
        ("named", 2): b"<p>Worker 3 was named.</p>",
        ("named/2", 2): b"<p>Worker 4 was named.</p>",
    }
    assert not troubles


@pytest.mark.parametrize("render", [plugin_util.markdown_to_safe_html, plugin_util.safe_html])
def test_markup_stays_text_on_the_page(render, deliver, tmp_path):
    deliver(live.TensorBoard(tmp_path), named(f"</p>\n\n# {HOSTILE} ![a](b) &lt;"))
    page = render(texts(tmp_path)["named", 14])
    assert re.findall("<.*?>", page) == ["<p>", "</p>"]
    assert "[x](y) <img src=x> **b**" in html.unescape(page)
    assert "![a](b) &lt;" in html.unescape(page)


def test_a_running_job_shows_and_a_restart_adds_to_it(dispatch, deliver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dispatcher = dispatch(live.TensorBoard("tb"), *map(step, range(500)))
    until(lambda: len(scalars("tb").get("gradient_norm", ())) == 500)
    dispatcher.close(DEADLINE)
    deliver(live.TensorBoard("tb"), step(500))
    assert [at for at, _ in scalars("tb")["gradient_norm"]] == list(range(501))


def test_writing_goes_on_after_a_full_disk(tmp_path):
    code = """
        import resource, sys, threading, gradward, gradward._evidence as area
        from gradward.live import TensorBoard

        failed, place = threading.Event(), area.RankInfo("a", None, "h", True, True, True, None)
        dispatcher = area.Dispatcher([TensorBoard(sys.argv[1])], place, lambda *m: print(*m) or failed.set())
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        dispatcher.send(gradward.Event("named", 1, "torn" * 100))
        failed.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        dispatcher.send(gradward.Event("named", 2, "whole"))
        dispatcher.close(1000)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), str(tmp_path)]
    assert "failed: File too large" in subprocess.check_output(command, text=True, timeout=DEADLINE)
    assert texts(tmp_path) == {("named", 2): b"<p>whole</p>"}
