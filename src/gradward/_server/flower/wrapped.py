"""Checks that the user's strategy can be guarded, and routes its methods through the guard."""

import contextlib
from collections.abc import Iterator

from flwr.serverapp import strategy as stock
from flwr.serverapp.strategy import Strategy

from gradward._base.errors import ConfigError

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
