"""Events, places and waiting, for all the tests of the live outputs."""

import time
import urllib.request
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradward import Event
from gradward._evidence import RankInfo

DEADLINE = 30
ALONE = RankInfo("a77e", None, "node1", first=True, writes_log=True, first_on_host=True, run="run-a")
HOSTILE = 'a\n<13>1 forged\r\x00\x1b[2J"] \\ `<!channel>` @all [x](y) <img src=x> **b**\u2028\u202e\ud800é'


def rank(worker, writes_log=False, first_on_host=False):
    return replace(
        ALONE, worker=worker, first=worker == 0, writes_log=writes_log, first_on_host=first_on_host
    )


def start(workers=range(5), mode="local"):
    summary = {"mode": mode, "rule": "auto", "action": "exclude", "n": len(workers), "tolerance": 2}
    data = {"workers": list(workers), "gradward": "0.1.0", "summary": summary | {"named": []}}
    return Event("start", 0, "The guard is on.", data=data)


def step(number, left_out=(), **data):
    usual = {"distance": [100, 90, 110, None, 950], "norm": 1.5, "spread": 0.25}
    return Event("step", number, "", left_out, usual | data)


def named(worker=3, at=14):
    return Event("named", at, f"Worker {worker} was named.", (worker,))


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.005)
    return result


def scrape(port):
    """`{(name, *label values): value}`, as the client library's parser reads the page."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/metrics", timeout=DEADLINE) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def scalars(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag.removeprefix("gradward/"): [(each.step, each.value) for each in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }
