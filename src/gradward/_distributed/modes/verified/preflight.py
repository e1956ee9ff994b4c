"""What verified mode cannot check, and so refuses."""

from collections.abc import Iterator, Sequence

from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from gradward._core.aggregation.rule import aggregator_name, rule_uses
from gradward._core.guard.settings import Settings
from gradward._distributed.optimizer_hooks import innermost

MOST_RANKS = 64
# Each of these is a weighted sum of the rows, with weights that follow from their lengths and distances.
RULES = ("auto", "mean", "krum", "multi_krum", "monna", "mda", "smea", "caf")

_SORTS = "sorts each column, and no short message shows that all columns were sorted right"
_WHY_NOT = {
    **dict.fromkeys(("median", "trimmed_mean", "meamed", "phocas", "bulyan"), _SORTS),
    **dict.fromkeys(("geometric_median", "centered_clipping"), f"starts from the median, which {_SORTS}"),
    "dnc": "reads single columns, which sketches cannot confirm",
    "signguard": "counts signs, which sketches cannot confirm",
}


def settings_problems(settings: Settings) -> Iterator[str]:
    if not any(rule_uses(settings.rule, name) for name in RULES):
        name = aggregator_name(settings.rule)
        why = _WHY_NOT.get(name, "is no weighted sum of the rows")
        yield f"verify=True cannot check rule {name}: it {why}. Use one of {', '.join(RULES)}."
    if settings.momentum:
        yield "verify=True cannot check worker momentum, which only each shard's owner holds. Leave it out."
    if settings.action == "watch":
        yield "verify=True cannot go with action='watch', which leaves the update to DDP's own all-reduce."


def job_problems(model: object, optimizers: Sequence[object], n: int) -> Iterator[str]:
    if isinstance(model, FSDPModule):
        yield "verify=True needs DDP. Under FSDP2 each weight lives on one rank, which can always alter it."
    if not 3 <= n <= MOST_RANKS:
        yield (
            f"verify=True needs 3 to {MOST_RANKS} ranks, not {n}: fewer have no honest majority, and its "
            "rounds and messages grow with their number."
        )
    if isinstance(model, DistributedDataParallel):
        for flag in "find_unused_parameters", "static_graph":
            if getattr(model, flag):
                yield (
                    f"verify=True cannot go with DDP's {flag}: an all-reduce that any rank can falsify would "
                    "decide which gradients are kept. Turn it off, and let every parameter reach the loss."
                )
    if any(type(innermost(each)).__name__ == "ZeroRedundancyOptimizer" for each in optimizers):
        yield "verify=True cannot go with ZeroRedundancyOptimizer, where one rank updates a weight for all."
