"""Masking plus unmasking, beside Flower's SecAgg+ on the same vectors. Needs the extra `flower`.

    python benchmarks/masking.py

Both run in this process, on one thread and without a network. The time is that of all of a group's workers
and of the server, from the float vectors to their mean. Flower runs its own mod and workflow with its default
ranges, and its two rounds of key set-up are not counted. gradward's time includes checking the mates'
certificates, agreeing on keys, and hashing the model and the gradient.
"""

import argparse
import logging
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import flwr
import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState, compat
from flwr.supercore.task_identity import TaskIdentity
from measuring import heading, line, machine

from gradward._server.identity.authority import Authority
from gradward._server.protocol.schema import ModelSchema
from gradward._server.protocol.wire import Header, encode
from gradward._server.secure_aggregation.fixed_point import WORD, decode
from gradward._server.secure_aggregation.masker import Masker

EXPONENT = 3  # Flower's default range is from -8 to 8 too.
CLOCK = time.process_time


class Flower:
    """Stands in for its grid and its strategy. All else is Flower's own code."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.nodes = {
            node: (Context(1, node, {}, RecordDict(), {}), ndarrays_to_parameters([vector]))
            for node, vector in enumerate(vectors, 10)
        }
        self.workflow = SecAggPlusWorkflow(1.0, 2, max_weight=1)

    def configure_fit(self, *_):
        return [
            (SimpleNamespace(node_id=node), FitIns(ndarrays_to_parameters([]), {})) for node in self.nodes
        ]

    def aggregate_fit(self, _, results, __):
        self.mean = results[0][1].parameters
        return None, {}

    def send_and_receive(self, messages, timeout):
        replies = []
        for message in messages:
            context, vector = self.nodes[message.metadata.dst_node_id]
            # The mod changes the settings that it is sent, which a network would have copied.
            records = message.content.config_records
            message.content = RecordDict({key: ConfigRecord(dict(each)) for key, each in records.items()})

            def train(message, _, vector=vector):
                result = FitRes(Status(Code.OK, ""), vector, 1, {})
                return Message(compat.fitres_to_recorddict(result, True), reply_to=message)

            replies.append(secaggplus_mod(message, context, train))
        return replies

    def round(self, number: int) -> tuple[float, np.ndarray]:
        nothing = compat.parameters_to_arrayrecord(ndarrays_to_parameters([]), True)
        records = {
            MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: number}),
            MAIN_PARAMS_RECORD: nothing,
        }
        clients = SimpleNamespace(num_available=self.nodes.__len__)
        context = SimpleNamespace(state=RecordDict(records), strategy=self, client_manager=clients)
        state, workflow = WorkflowState(), self.workflow
        workflow.setup_stage(self, context, state)
        workflow.share_keys_stage(self, context, state)
        start = CLOCK()
        workflow.collect_masked_vectors_stage(self, context, state)
        workflow.unmask_stage(self, context, state)
        return CLOCK() - start, parameters_to_ndarrays(self.mean)[0]


class Gradward:
    def __init__(self, vectors: np.ndarray, folder: Path) -> None:
        self.vectors, authority = torch.from_numpy(vectors), Authority.init(folder / "ca")
        schema = ModelSchema.of(torch.nn.Linear(vectors.shape[1], 1, bias=False))
        self.maskers, self.cards = [Masker(schema, len(vectors)) for _ in vectors], {}
        for at, masker in enumerate(self.maskers):
            masker.begin("run")
            self.cards[f"w{at}"] = asdict(
                masker.signed_key(authority.issue(f"w{at}", "worker", folder / f"w{at}"))
            )

    def round(self, number: int) -> tuple[float, np.ndarray]:
        head = encode(step=number, whole=False, masking={"group": self.cards, "exponents": [EXPONENT]})
        start, rows, width = CLOCK(), [], self.vectors.shape[1]
        for masker, vector in zip(self.maskers, self.vectors, strict=True):
            masker.accept_assignment(Header(head))
            rows.append(masker.wrap([vector], None).body[0].numpy().view(WORD))
        decode(rows, [width], [EXPONENT])
        return CLOCK() - start, rows[0].view(np.float32)[:width]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[10_000, 100_000, 1_000_000, 10_000_000])
    parser.add_argument("--sizes", type=int, nargs="+", default=[3, 5])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # Its runtime would set these.
    logging.getLogger("flwr").setLevel(logging.ERROR)
    heading(
        "Masking plus unmasking",
        f"{machine()}, flwr {flwr.__version__}. The best CPU time of {options.rounds} rounds, and the "
        "largest error in the mean. The target is twice as fast.",
        ["Group", "Values", "gradward, ms", "SecAgg+, ms", "Times as fast", "gradward's error", "SecAgg+'s"],
    )
    for size in options.sizes:
        for width in options.widths:
            vectors = np.random.default_rng(0).standard_normal((size, width), np.float32) / 4
            exact, times, errors = vectors.mean(0, np.float64), [], []
            with tempfile.TemporaryDirectory() as folder:
                for side in Gradward(vectors, Path(folder)), Flower(vectors):
                    rounds = [side.round(number + 1) for number in range(options.rounds)]
                    times.append(min(seconds for seconds, _ in rounds))
                    errors.append(max(np.abs(mean - exact).max() for _, mean in rounds))
            figures = [f"{1000 * each:.1f}" for each in times] + [f"{times[1] / times[0]:.1f}"]
            line([str(size), f"{width:,}", *figures, *(f"{error:.0e}" for error in errors)])


if __name__ == "__main__":
    main()
