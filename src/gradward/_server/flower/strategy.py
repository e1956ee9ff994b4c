"""The strategy that stands between a ServerApp's own strategy and the nodes' replies."""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid, strategy as stock
from flwr.serverapp.strategy import Result, Strategy

from gradward._base.errors import ConfigError, QuorumError
from gradward._base.events import Verdict
from gradward._base.options import whole_number
from gradward._core import (
    MAX_WORKERS,
    Action,
    Outputs,
    PathLike,
    Rule,
    Settings,
    check_outputs,
    check_path,
    check_settings,
    resolve_rule,
)
from gradward._evidence import OnEvent
from gradward._server.flower.arrays import Layout
from gradward._server.flower.guard import RoundGuard
from gradward._server.flower.metrics import median_metrics
from gradward._server.flower.rounds import RoundRequest, TrainingRound, least_sample, node_of
from gradward._server.protocol.job_spec import tolerance_and_quorum

_KEYWORDS = ("rule", "f", "quorum", "action", "iid", "momentum", "seed")
_OUTPUTS = ("run_dir", "audit_key", "heads_dir", "on_event")
_HOOKS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate", "summary")
_OWN_RULE = "is a rule itself, and would be left with one reply. Wrap FedAvg, and pass rule={!r}."
_TREES = "joins trees, which have no update to compare."
_NOISE = (
    "sizes its noise for a plain mean, and one node can move a robust rule further, so its epsilon would be "
    "wrong. Add the noise on the nodes, as LocalDpMod does."
)
_REFUSED: dict[type[Strategy], str] = {
    stock.Krum: _OWN_RULE.format("krum"),
    stock.MultiKrum: _OWN_RULE.format("multi_krum"),
    stock.Bulyan: _OWN_RULE.format("bulyan"),
    stock.FedMedian: _OWN_RULE.format("median"),
    stock.FedTrimmedAvg: _OWN_RULE.format("trimmed_mean"),
    stock.QFedAvg: "weighs each node by the loss that it reports, which a bad node chooses. Wrap FedAvg.",
    stock.FedXgbBagging: _TREES,
    stock.FedXgbCyclic: _TREES,
    stock.DifferentialPrivacyClientSideAdaptiveClipping: _NOISE,
    stock.DifferentialPrivacyClientSideFixedClipping: _NOISE,
    stock.DifferentialPrivacyServerSideAdaptiveClipping: _NOISE,
    stock.DifferentialPrivacyServerSideFixedClipping: _NOISE,
}


class Guarded(Strategy):
    """`strategy`, with a `Guard` between it and the nodes.

    It still samples, configures and steps its optimizer, but sees one reply a round: the global arrays
    plus the rule's update, with the median buffers and metrics. A round with fewer than `quorum` usable
    replies is skipped. The other keywords are those of `Guard`. Nothing is guaranteed for a round in which
    half of the replies, or more than `f`, are bad, nor if anyone may join under as many ids as they like.
    """

    def __init__(
        self,
        strategy: Strategy,
        rule: Rule | str = "auto",
        *,
        f: int | None = None,
        quorum: int | None = None,
        action: Action = "exclude",
        iid: bool | None = None,
        momentum: float = 0.0,
        seed: int | None = None,
        run_dir: PathLike | None = None,
        audit_key: PathLike | None = None,
        heads_dir: PathLike | None = None,
        on_event: OnEvent = None,
        **options: Any,
    ) -> None:
        self._wrapped, self.strategy = WrappedStrategy(strategy, Guarded), strategy
        chosen = resolve_rule(rule, f, options, (*_KEYWORDS, *_OUTPUTS))
        if chosen.needs_reference:
            raise ConfigError(
                "Rule fltrust needs a gradient on trusted data, which a strategy does not have."
            )
        self._quorum = (
            None if quorum is None else whole_number("quorum", quorum, least=least_sample(chosen, None))
        )
        self._settings = check_settings(
            least_sample(chosen, self._quorum), chosen, None, action, iid, momentum, seed, {}
        )
        self._outputs = check_outputs(run_dir, audit_key, heads_dir, on_event)
        # Until a round shows the model and a sample's size, this one keeps the state and records nothing.
        self._guard, self._open = RoundGuard(self._planned(0), {}, Outputs()), False
        self._layout: Layout | None = None
        self._training: TrainingRound | None = None
        self._evaluation: RoundRequest | None = None
        self._unlogged: list[Path] = []  # Checkpoints that were noted while the log was not open.
        self._rounds = self._skipped = 0

    @property
    def named(self) -> dict[int, Verdict]:
        """The nodes found bad, by id, each with the evidence."""
        return {int(node): verdict for node, verdict in self._guard.membership.named.items()}

    def pardon(self, node: int | str) -> None:
        """Let a named node back in, with a clean record."""
        self._guard.membership.pardon(str(node))

    def note_checkpoint(self, path: PathLike) -> None:
        """Say that this file or folder holds the model as it is now. The audit log gets its SHA-256."""
        self._guard.membership.guard.note_checkpoint(path)
        if not self._open:
            self._unlogged.append(check_path("path", path))

    def last_clean_checkpoint(self, *, margin: int = 0) -> Path | None:
        """The latest noted checkpoint from `margin` rounds or more before any named node was suspect."""
        return self._guard.membership.guard.last_clean_checkpoint(margin=margin)

    def state_dict(self) -> dict[str, Any]:
        """What the guard has learnt, with its secret key. The wrapped strategy's state is no part of it."""
        return self._guard.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state, between rounds. A refused state changes nothing."""
        sizes = self._layout.sizes if self._layout else None
        guard = RoundGuard.restored(self._planned(0), sizes, Outputs(), state_dict)
        self.close()
        self._guard, self._unlogged = guard, []

    def close(self) -> None:
        """End the audit log and the listeners, as `start` does. Another round opens them again."""
        if self._open:
            self._guard.close()
        self._open, self._training = False, None

    def start(self, *arguments: Any, **keywords: Any) -> Result:
        """Run the wrapped strategy's own `start`. Raises `QuorumError` if it made no update at all."""
        self._rounds = self._skipped = 0
        try:
            with self._wrapped.diverted(self) as strategy:
                result = strategy.start(*arguments, **keywords)
        finally:
            self.close()
        if self._skipped and self._skipped == self._rounds:
            raise QuorumError("Every round was skipped, so nothing was trained. The log above says why.")
        if not self._rounds and getattr(result, "arrays", None):
            raise ConfigError(
                f"{type(self.strategy).__name__}.start made a model that NO GUARD HAS SEEN. It must call "
                "self.configure_train and self.aggregate_train in each round."
            )
        return result

    def summary(self) -> None:
        facts = self._settings.rule.name, self._settings.action, self._outputs.run_dir or "none"
        logging.getLogger("flwr").info("\t├──> gradward: mode flower, rule %s, action %s, log %s", *facts)
        self._wrapped.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._layout is None and (count := len(list(grid.get_node_ids()))) > MAX_WORKERS:
            raise ConfigError(f"gradward follows up to {MAX_WORKERS:,} nodes, and this grid has {count:,}.")
        layout = self._layout = self._layout or Layout.of(arrays)
        model = layout.values(arrays)
        messages = list(self._wrapped.configure_train(server_round, arrays, config, grid))
        if not self._open:
            self._begin(layout, len(set(map(node_of, messages))))
        messages = [message for message in messages if self._guard.admit(node_of(message))]
        request = self._request(f"Round {server_round}", messages, self._settings.rule, self._quorum)
        self._training = TrainingRound(server_round, request, layout, model, self._settings, self._quorum)
        return list(request.messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        training, self._training, replies = self._training, None, list(replies)
        if training is None or training.number != server_round:
            raise _unasked("train", server_round)
        if not training.request.sampled:  # The app only evaluates.
            return None, None
        self._rounds += 1
        aggregate = training.aggregate(self._guard, replies, self._wrapped.count_key)
        if self._settings.action == "watch":
            return self._wrapped.aggregate_train(server_round, replies)
        if aggregate is None:
            self._skipped += 1
            return None, None
        reply = Message(aggregate.content, reply_to=training.request.messages[0])
        arrays, metrics = self._wrapped.aggregate_train(server_round, [reply])
        if arrays is not None:  # Strategies turn whole numbers into floats, and put buffers through Adam.
            arrays = training.layout.record(training.layout.values(arrays) | aggregate.buffers)
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = self._wrapped.configure_evaluate(server_round, arrays, config, grid)
        self._evaluation = self._request(f"Evaluation {server_round}", list(messages), Rule("median"), None)
        return list(self._evaluation.messages)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        request, self._evaluation = self._evaluation, None
        if request is None:
            raise _unasked("evaluate", server_round)
        if self._settings.action == "watch":
            return self._wrapped.aggregate_evaluate(server_round, replies)
        if not request.sampled:
            return None
        contents = list(request.answers(replies).values())
        if why := request.shortage(Rule("median"), None, len(contents)):
            request.log("no_evaluation", f"{request.title} gave no metrics: {why}")
            return None
        content = RecordDict({**median_metrics(contents, self._wrapped.count_key)})
        return self._wrapped.aggregate_evaluate(
            server_round, [Message(content, reply_to=request.messages[0])]
        )

    def _request(self, title: str, messages: list[Message], rule: Rule, quorum: int | None) -> RoundRequest:
        request = RoundRequest(title, self._guard.log)
        named = [] if self._settings.action == "watch" else list(map(str, self._guard.membership.named))
        request.ask(messages, named, rule, quorum, self._settings.rule.f or 0)
        for node in sorted({*named} & {*map(node_of, request.messages)}):
            self._guard.note_retained(node)
        return request

    def _planned(self, sampled: int) -> Settings:
        planned = max(sampled, len(self._settings.workers))
        f, _ = tolerance_and_quorum(self._settings.rule, planned, self._quorum)
        return replace(self._settings, workers=(), tolerance=f, planned=planned)

    def _begin(self, layout: Layout, sampled: int) -> None:
        terms, before = (self._planned(sampled), layout.sizes, self._outputs), self._guard
        self._guard = (
            RoundGuard.restored(*terms, before.state_dict())
            if before.membership.steps
            else RoundGuard(*terms)
        )
        self._open, unlogged, self._unlogged = True, self._unlogged, []
        for path in filter(Path.exists, unlogged):
            self.note_checkpoint(path)


def _unasked(task: str, number: int) -> ConfigError:
    return ConfigError(
        f"Round {number} has replies to nothing that the guard sent. Call configure_{task} on the Guarded "
        f"strategy before each aggregate_{task}."
    )


class WrappedStrategy:
    """The user's strategy, with its original methods kept for the guard to call."""

    def __init__(self, strategy: object, wrapper: type[Strategy]) -> None:
        if not isinstance(strategy, Strategy):
            given = strategy if isinstance(strategy, type) else type(strategy)
            raise ConfigError(
                "Guarded takes an instance of a strategy from flwr.serverapp.strategy, as in "
                f"Guarded(FedAvg()), not {'the class' if given is strategy else 'a'} "
                f"{given.__module__}.{given.__name__}."
            )
        self._strategy = strategy
        for layer in self._layers():
            for kind, reason in (*_REFUSED.items(), (wrapper, "is guarded already.")):
                if isinstance(layer, kind):
                    raise ConfigError(f"{type(layer).__name__} cannot be guarded: it {reason}")
        # Taken now, since `diverted` puts others in their place.
        self.configure_train, self.aggregate_train = strategy.configure_train, strategy.aggregate_train
        self.configure_evaluate = strategy.configure_evaluate
        self.aggregate_evaluate, self.summary = strategy.aggregate_evaluate, strategy.summary

    @property
    def count_key(self) -> str:
        keys = (getattr(layer, "weighted_by_key", None) for layer in self._layers())
        return next(filter(None, keys), "num-examples")

    @contextlib.contextmanager
    def diverted(self, wrapper: Strategy) -> Iterator[Strategy]:
        """Apps override `start` to save and to plot. That must run, and must not get around the guard."""
        members = vars(self._strategy)
        before = {name: members[name] for name in _HOOKS if name in members}
        members.update({name: getattr(wrapper, name) for name in _HOOKS})
        try:
            yield self._strategy
        finally:
            for name in _HOOKS:
                del members[name]
            members.update(before)

    def _layers(self) -> list[Strategy]:
        """Flower's wrappers keep what they wrap as `strategy`."""
        layers = [self._strategy]
        while isinstance(inner := getattr(layers[-1], "strategy", None), Strategy) and inner not in layers:
            layers.append(inner)
        return layers
