"""Whatever one node answers, the round goes on and the others' work is kept."""

import io
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings, strategies as st

from gradward._server.flower.arrays import Layout, MalformedError
from gradward.flower import Guarded
from tests.server.flower.bench import (
    FIRST,
    Grid,
    assert_alike,
    honest,
    model,
    record,
    reply,
    silent,
    told,
    trained,
    values,
)


def run(odd, nodes=5, **keywords):
    strategy = Guarded(FedAvg(**{"fraction_evaluate": 0.0} | keywords), seed=0)
    return strategy, strategy.start(Grid(nodes, odd), model(), 2)


def raw(data):
    """Flower's own fields say that all is well."""
    return Array("float32", (10,), "numpy.ndarray", data)


def header(text):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text


def pickled_objects():
    file = io.BytesIO()
    np.save(file, np.array([None] * 10), allow_pickle=True)
    return file.getvalue()


def having(**arrays):
    return lambda message: reply(message, trained(message) | arrays)


def posing(**metadata):
    def node(message):
        answer = reply(message, trained(message, math.nan))
        answer.metadata.__dict__.update(metadata)
        return answer

    return node


GOOD = Array(np.zeros(10, np.float32)).data
TERABYTE = header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (274877906944,)}")
UNUSABLE = {
    "'bias' is missing": lambda m: reply(m, {k: v for k, v in trained(m).items() if k != "bias"}),
    "'\\x1b[2J\\n' is unknown": having(**{"\x1b[2J\n": np.zeros(1)}),
    "has shape (1,), not (10,)": having(bias=np.zeros(1, np.float32)),
    "has shape (10, 20)": having(weight=np.zeros((10, 20), np.float32)),
    "has shape (274877906944,)": having(bias=raw(TERABYTE)),
    "of type int32": having(bias=np.zeros(10, np.int32)),
    "of type complex64": having(bias=np.zeros(10, np.complex64)),
    "of type str": having(bias=np.array(["1.0"] * 10)),
    "of type object": having(bias=raw(pickled_objects())),
    "values that are no int64": having(count=np.float64("nan")),
    "values that are no bool": having(mask=np.array([2, 0])),
    "'bias' is not in NumPy's format": having(bias=raw(pickle.dumps([0.0] * 10))),
    "'mask' is not in NumPy's format": having(mask=raw(header(b"(" * 900))),
    "'count' is not in NumPy's format": having(count=raw(b"")),
    "not as long": having(bias=raw(GOOD[:-1])),
    "as its header says": having(bias=raw(GOOD + bytes(4))),
    "0 ArrayRecords": lambda m: Message(RecordDict(), reply_to=m),
    "2 ArrayRecords": lambda m: reply(m, trained(m), more=record(trained(m))),
    "an error, 'out of\\nmemory": lambda m: Message(Error(1, "out of\nmemory" + "!" * 9999), reply_to=m),
    "ignored 1 message that": posing(_src_node_id=FIRST + 1),
    "did not answer what": posing(_reply_to_message_id="of an earlier round"),
    "the sender was asked": posing(_src_node_id=7),
}


@pytest.mark.parametrize("reason", UNUSABLE)
def test_an_unusable_reply_counts_as_none_and_is_reported(reason, caplog):
    strategy, result = run({0: UNUSABLE[reason]})
    assert_alike(result.arrays, run({0: silent})[1].arrays, 0)
    message = told(caplog, "bad_reply")[0].message
    assert reason in message
    assert message.isprintable()
    assert len(message) < 400
    assert not strategy.named


def renamed(message):
    content = {"x": record(trained(message)), "y": MetricRecord({"z": 1}), "arrays": ConfigRecord({"a": "b"})}
    return Message(RecordDict(content), reply_to=message)


def reporting(metrics):
    return lambda message: reply(message, trained(message), metrics)


HARMLESS = {
    "reordered": lambda m: reply(m, dict(reversed(trained(m).items()))),
    "wider": lambda m: having(bias=trained(m)["bias"].astype(">f8"), mask=np.array([1, 0]))(m),
    "fortran": lambda m: having(weight=np.asfortranarray(trained(m)["weight"]))(m),
    "repeated": lambda m: [honest(m), *[reply(m, trained(m, -50))] * 9],
    "renamed": renamed,
    "no metrics": reporting({}),
    "NaN metrics": reporting({"train_loss": math.nan, "num-examples": math.nan}),
    "list metrics": reporting({"train_loss": [1.0], "num-examples": [1, 2], "new": 1}),
    "huge count": reporting({"train_loss": 10**400, "num-examples": 10**400}),
    "cancelling count": reporting({"train_loss": -math.inf, "num-examples": -40}),
    "wild buffers": having(count=np.int64(-(2**63)), mask=np.array([False, True])),
}


@pytest.mark.parametrize("kind", HARMLESS)
def test_an_odd_reply_with_a_good_update_counts_once_and_changes_nothing_else(kind):
    strategy, result = run({0: HARMLESS[kind]})
    assert_alike(result.arrays, run({})[1].arrays, 0)
    assert {number: dict(each) for number, each in result.train_metrics_clientapp.items()} == {
        1: {"train_loss": 1.0},
        2: {"train_loss": 1.0},
    }
    assert not strategy.named


def test_an_error_from_the_superlink_is_put_down_to_the_node_that_was_asked(caplog):
    def lost(message):
        answer = Message(Error(3, "unavailable"), reply_to=message)
        answer.metadata.__dict__["_src_node_id"] = 1
        return answer

    run({3: lost})
    assert told(caplog, "bad_reply")[0].workers == (str(FIRST + 3),)


def test_a_header_allocates_nothing():
    layout, arrays = Layout.of(model()), record(values(model()) | {"bias": raw(TERABYTE)})
    tracemalloc.start()
    try:
        with pytest.raises(MalformedError):
            layout.read(arrays, values(model()), layout.blank_rows(1)[0])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 80), st.integers(0, 4), st.binary(max_size=4) | st.text("(),'<OV9-", max_size=4))
def test_damaged_bytes_are_read_as_numpy_reads_them_or_refused(at, cut, patch):
    data = GOOD[:at] + (patch.encode() if isinstance(patch, str) else patch) + GOOD[at + cut :]
    layout = Layout.of(record({"bias": np.ones(10, np.float32)}))
    row = layout.blank_rows(1)[0]
    try:
        layout.read(record({"bias": raw(data)}), {"bias": np.ones(10, np.float32)}, row)
    except MalformedError:
        return
    np.testing.assert_array_equal(row, raw(data).numpy() - 1)


def test_evaluation_is_the_median_of_what_most_nodes_report_whatever_their_counts():
    def node(accuracy, count, **more):
        metrics = {"accuracy": accuracy, "per_class": [accuracy, 1.0], "num-examples": count} | more
        return lambda m: honest(m) if m.metadata.message_type == "train" else reply(m, None, metrics)

    liars = {0: node(99.0, 10**12, own=1.0, per_class=[7, 7]), 1: node(math.nan, 0, per_class=[0.0])}
    _, result = run(liars | {2: node(0.5, 1), 3: node(0.6, 1), 4: node(0.7, 1)}, fraction_evaluate=1.0)
    assert dict(result.evaluate_metrics_clientapp[2]) == {"accuracy": 0.7, "per_class": [0.7, 1.0]}


def test_a_minority_cannot_own_a_metric_that_few_others_report():
    odd = {0: reporting({"rare": -9.0}), 1: reporting({"rare": -9.0}), 2: reporting({"rare": 1.0})}
    assert run(odd)[1].train_metrics_clientapp[1]["rare"] == 1.0


def test_a_loss_that_is_nan_on_most_nodes_is_shown_and_counts_of_zero_do_no_harm():
    result = run(dict.fromkeys(range(5), reporting({"train_loss": math.nan, "num-examples": 0})))[1]
    assert math.isnan(result.train_metrics_clientapp[1]["train_loss"])
    assert_alike(result.arrays, run({})[1].arrays, 0)
