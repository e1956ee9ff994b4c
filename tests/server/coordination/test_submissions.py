"""Whatever a worker sends, it is counted once or refused, and the step goes on."""

import contextlib
import json
import pickle
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings, strategies as st

from gradward import RefusedError
from gradward._server.coordination.worker_handler import Exchange
from gradward._server.protocol import wire
from gradward._server.protocol.tensors import TensorWriter, chunks
from tests.server.coordination.bench import Bench, peer

WIDE = wire.CHUNK // 4 + 10  # Two chunks.


@pytest.mark.parametrize(
    ("change", "body", "words"),
    [
        (None, [], "not gradward's protocol"),
        ({}, [pickle.dumps(torch.zeros(16))], "where 64 are due"),
        ({"blueprint": "0" * 64}, [bytes(64)], "not the server's"),
        ({"bytes": 60}, [bytes(60)], "has 64 bytes, not 60"),
        ({"bytes": 10**12}, [], "not 1,000,000,000,000"),
        ({"bytes": 10**30}, [], "out of range"),
        ({"extra.weight": [3]}, [bytes(64)], "unknown key 'extra.weight'"),
        *(({"samples": count}, [bytes(64)], "unknown key 'samples'") for count in (0, -2999, 1e9)),
        ({"step": "0"}, [bytes(64)], "step must be a whole number"),
        ({}, [b"\0"] * 64, "1 bytes where 64 are due"),
        ({"op": "evict"}, [], "operator's certificate"),
    ],
)
def test_a_bad_submission_is_refused_before_allocation_and_the_step_completes(change, body, words):
    bench = Bench(4)
    frame = pickle.dumps({"weight": 1}) if change is None else bench.header(**change)
    peer("w3")
    tracemalloc.start()
    with pytest.raises(RefusedError, match=words):
        bench.call("w3", frame, body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    assert bench.step([1.0] * 3).tolist() == [1] * 16
    assert bench.kinds("turned_away") == ["turned_away"]
    assert not bench.membership.named


def test_a_cut_upload_and_a_repeated_one_count_once_and_an_old_one_is_stale():
    bench, row = Bench(3, WIDE, "mean"), torch.full((WIDE,), 4.0)
    cut = bench.call("w0", bench.header(), list(chunks([row * 100]))[:1])
    assert cut.wants_chunk
    assert not bench.job.inbox.whole
    assert [bench.send("w0", value).outcome for value in (4.0, 999.0)] == ["counted", "duplicate"]
    bench.handler.feed(cut, bytes(40))  # The first connection wakes up after all.
    assert torch.equal(bench.step({"w1": 1.0, "w2": 1.0}), row / 2)
    assert [bench.send("w0", 4.0, **old).outcome for old in ({"step": 0}, {"run": "0"})] == ["stale"] * 2
    assert not bench.job.inbox.whole
    assert not bench.kinds("turned_away", "shared_certificate")


def test_an_upload_that_outlasts_its_step_cannot_write_into_the_next():
    bench = Bench(4, WIDE, "mean")
    slow = bench.call("w3", bench.header(), [bytes(wire.CHUNK)])
    bench.step([1.0] * 3)
    for name in bench.names[:3]:
        bench.send(name, 2.0)
    bench.handler.feed(slow, b"\xff" * 40)
    assert slow.outcome == "stale"
    assert bench.close().unique().tolist() == [2]


def test_one_certificate_in_two_processes_has_one_vote_and_raises_a_warning():
    bench = Bench(3, rule="mean")
    bench.send("w0", 4.0)
    bench.send("w0", 400.0, process=2)
    assert bench.step({"w1": 1.0, "w2": 1.0}).tolist() == [2] * 16
    assert bench.kinds("shared_certificate") == ["shared_certificate"]


def test_a_slow_reader_is_cut_off_and_never_gets_a_mix_of_two_models():
    bench = Bench(3, WIDE, "mean")
    body = iter(bench.handler.conclude(bench.join()[0]).body)
    assert len(next(body)) == wire.CHUNK
    bench.step([1.0] * 3)
    assert not list(body)


def test_a_flood_is_cut_short_and_leaves_few_records():
    bench, reasons = Bench(4), []
    for _ in range(3000):
        bench.now += 0.001
        with pytest.raises(RefusedError) as caught:
            bench.call("w3", b"junk")
        reasons.append(caught.value.reason)
    assert reasons.count("malformed") < 40
    assert len(bench.events) == 5
    bench.now += 60
    with pytest.raises(RefusedError):
        bench.call("w3", b"junk")
    assert bench.events[-1].data["unrecorded"] == reasons.count("malformed") - 5


def test_honest_workers_are_never_slowed_however_fast_the_steps():
    bench = Bench(1, rule="mean")
    for _ in range(60):
        bench.step([1.0])
    assert (bench.now, bench.job.step) == (0, 60)


def test_another_version_says_what_to_do():
    with pytest.raises(RefusedError, match=r"version 2 of the protocol.*same gradward"):
        wire.Header(b"GWD\x02{}")


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)
KEYS = st.sampled_from(["op", "blueprint", "run", "step", "bytes", "loss", "process", "offer", "evidence"])
OPS = st.sampled_from(["exchange", "challenge", "attest", "leave", "blueprint"])


def test_any_call_is_served_or_refused_and_moves_nothing():
    bench = Bench(4)
    good = bench.header()
    changed = st.builds(
        lambda op, changes: bench.header(**{"op": op} | changes),
        OPS,
        st.dictionaries(KEYS, VALUES, max_size=2),
    )
    spliced = st.builds(
        lambda at, junk, gap: good[:at] + junk + good[at + gap :],
        st.integers(0, len(good)),
        st.binary(max_size=4),
        st.integers(0, 4),
    )
    nasty = [b"[" * 100_000, b"9" * 5000, b'"\\ud800"', b"\xff", json.dumps({"op": "\ud800"}).encode()]
    frames = changed | spliced | st.sampled_from([b"GWD\x01" + each for each in nasty]) | st.binary()

    @settings(max_examples=250, derandomize=True, deadline=None, database=None)
    @given(frames, st.lists(st.binary(max_size=70) | st.binary(min_size=64, max_size=64), max_size=2))
    def fuzz(frame, body):
        bench.now += 1
        with contextlib.suppress(RefusedError):
            if isinstance(call := bench.call("w3", frame, body), Exchange):
                wire.Header(bench.handler.conclude(call).header)
        assert bench.job.inbox.whole.keys() <= {"w3"}
        assert not bench.job.inbox.rows[0].any()
        bench.job.inbox.drop("w3")

    fuzz()
    assert not bench.weights.any()
    assert bench.step([1.0] * 3).tolist() == [1] * 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64])
def test_tensors_cross_chunks_unchanged(dtype):
    shapes = (), (0, 3), (700, 801), (3, 5)
    sent = [(torch.rand(shape) * 3).to(dtype) for shape in shapes]
    sent[-1] = sent[-1].T
    received = [torch.zeros_like(each) for each in sent]
    writer = TensorWriter(received)
    for chunk in chunks(sent):
        writer.feed(chunk)
    assert all(map(torch.equal, sent, received))
    with pytest.raises(RefusedError):
        writer.feed(b"x")


def test_a_worker_of_version_1_is_still_understood():
    golden, bench = (
        json.loads((Path(__file__).parent / "golden/exchange-v1.json").read_text()),
        Bench(1, 2, "mean"),
    )
    bench.job.run = "r"
    call = bench.call("w0", golden["head"].encode(), [bytes.fromhex(golden["body"])])
    bench.close()
    answer = bench.handler.conclude(call)
    assert wire.Header(answer.header).fields.items() >= golden["answer"].items()
    assert b"".join(answer.body).hex() == golden["model"]
