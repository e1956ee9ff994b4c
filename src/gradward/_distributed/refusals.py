"""What `protect` refuses before the first step, because the guard could not cover it."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn

from gradward._base.errors import ConfigError
from gradward._base.text import listed
from gradward._base.torch_compat import takes_step_hooks
from gradward._core import DTYPES, OPACUS_REFUSAL, Rule, aggregator_name, rule_uses
from gradward._distributed.hooks import innermost, parameters_of

Features = Mapping[str, str]  # Those of a job, each with the words that a message uses for it.

# Every refused combination: any keyword of the first column with any feature of the second. The features are
# from `JobOptions.features`, `Adapter.features` and `set_up_job`. Their words fill {a} and {b}.
_CONFLICTS = (
    (
        "replay",
        "redundancy",
        "replay and redundancy cannot go together: a vote already repeats every gradient. Choose one.",
    ),
    (
        "verify",
        "replay redundancy",
        "verify=True cannot go with {b}, which compares gradients more finely than its sketches can confirm, "
        "so a rank that lies could frame another. Choose one.",
    ),
    (
        "verify",
        "momentum",
        "verify=True cannot check worker momentum, which only each shard's owner holds. Leave it out.",
    ),
    (
        "verify",
        "watch",
        "verify=True cannot go with action='watch', which leaves the update to DDP's own all-reduce.",
    ),
    (
        "verify",
        "fsdp",
        "verify=True needs DDP. Under FSDP2 each weight lives on one rank, which can always alter it.",
    ),
    (
        "verify",
        "find_unused_parameters static_graph",
        "verify=True cannot go with DDP's {b}: an all-reduce that any rank can falsify would decide which "
        "gradients are kept. Turn it off, and let every parameter reach the loss.",
    ),
    (
        "verify",
        "zero_redundancy",
        "verify=True cannot go with ZeroRedundancyOptimizer, where one rank updates a weight for all.",
    ),
    (
        "verify",
        "under_3_ranks over_64_ranks",
        "verify=True needs 3 to 64 ranks, not {b}: fewer have no honest majority, and its rounds and "
        "messages grow with their number.",
    ),
    (
        "verify",
        "join",
        "verify=True cannot go with Join, whose all-reduces any rank can falsify, and whose last ranks may "
        "all be bad. Give every rank the same number of batches.",
    ),
    (
        "replay redundancy",
        "fsdp",
        "{a} needs DDP. Under FSDP2 no rank holds the whole model, and each can alter the weights that the "
        "others would compute with.",
    ),
    (
        "all_to_all",
        "mesh",
        "Under {b} the guard keeps the framework's own reduction, which rule {a} with these options would "
        "have to replace. Use rule auto, without momentum.",
    ),
    ("verify replay redundancy rollback private", "flat", "{a} is not covered under {b}. Leave it out."),
    (
        "rollback",
        "stages",
        "rollback is not covered under {b}. Leave it out, and see guard.last_clean_checkpoint().",
    ),
    (
        "replay redundancy",
        "own_weights",
        "{a} needs the same weights on all ranks, and {b} may differ, through max_norm or because DDP "
        "ignores them.",
    ),
    (
        "replay redundancy",
        "sync_batch_norm",
        "{a} cannot go with SyncBatchNorm, which makes each gradient depend on what every other rank says. "
        "Use plain BatchNorm.",
    ),
    (
        "replay redundancy",
        "private",
        "{a} cannot go with make_private(): another rank would need this one's samples and its noise to "
        "compute the same gradient, and those are the secrets. Choose one.",
    ),
    (
        "replay",
        "under_3_ranks",
        "replay needs 3 ranks or more, not {b}: of two that disagree, either may be the bad one.",
    ),
    (
        "redundancy",
        "join",
        "redundancy cannot go with Join, since a rank without data has no vote. Give every group the same "
        "number of batches, as DistributedSampler does.",
    ),
    (
        "rollback",
        "watch stop",
        "rollback changes the model and goes on training, which action={b!r} does not. Leave one of them "
        "out, and see guard.last_clean_checkpoint().",
    ),
    (
        "topology",
        "not_ddp",
        "A topology needs a DistributedDataParallel model, not {b}. FSDP2 has an exchange of its own, and a "
        "Trainer wraps its model later: leave topology out for those.",
    ),
    (
        "topology",
        "verify",
        "verify checks one exchange among all ranks, which {a} does not have. Choose one.",
    ),
    (
        "topology",
        "replay redundancy",
        "replay and redundancy compare gradients in one exchange among all ranks, which {a} does not have. "
        "Leave them out, or the topology.",
    ),
    (
        "topology",
        "rollback",
        "rollback needs verdicts on single ranks that all ranks share, and {a} gives others too. Leave it "
        "out, and see guard.last_clean_checkpoint().",
    ),
    (
        "topology",
        "private",
        "make_private() cannot go with a topology, whose ranks agree on no last step and report no epsilon. "
        "Leave the topology out.",
    ),
    ("drain_dir", "watch", "action='watch' only reports, so it drains no host. Leave drain_dir out."),
    ("drain_dir", "gossip", "drain_dir needs verdicts that all ranks share, unlike gossip. Leave it out."),
    ("restart", "stop", "restart trains on to the next checkpoint, and action='stop' does not. Choose one."),
    ("gossip", "watch stop", "action={b!r} needs a step that all ranks share, unlike gossip. Drop it."),
    ("gossip", "verify_every", "verify_every compares replicas, and under gossip they differ. Leave it out."),
    (
        "gossip",
        "static_graph",
        "DDP's static_graph reduces the first gradients over all ranks. Turn it off for gossip.",
    ),
    (
        "gossip",
        "zero_redundancy",
        "ZeroRedundancyOptimizer needs every rank at every step. Use a plain one for gossip.",
    ),
    (
        "gossip",
        "sync_batch_norm",
        "SyncBatchNorm needs every rank at every step. Use plain BatchNorm for gossip.",
    ),
    ("gossip", "join", "Gossip needs no Join: a rank that runs out of data calls guard.close(). Remove it."),
)

# Each of these is a weighted sum of the gradients, with weights that follow from their lengths and distances.
VERIFIABLE_RULES = ("auto", "mean", "krum", "multi_krum", "monna", "mda", "smea", "caf")
_SORTS = "sorts each column, and no short message shows that all columns were sorted right"
_WHY_UNVERIFIABLE = {
    **dict.fromkeys(("median", "trimmed_mean", "meamed", "phocas", "bulyan"), _SORTS),
    **dict.fromkeys(("geometric_median", "centered_clipping"), f"starts from the median, which {_SORTS}"),
    "dnc": "reads single columns, which sketches cannot confirm",
    "signguard": "counts signs, which sketches cannot confirm",
}
_OTHER_FRAMEWORKS = {
    "deepspeed": "Under DeepSpeed, pass protect() the engine that deepspeed.initialize() returns.",
    "megatron": "Under Megatron, pass protect() its DistributedDataParallel chunks. Its FSDP is not covered.",
    "opacus": OPACUS_REFUSAL,
}


def refusal(problems: Sequence[str]) -> ConfigError:
    """One error with all of them, so that a user need not find them one run at a time."""
    return ConfigError(
        problems[0] if len(problems) == 1 else "\n- ".join(["Cannot protect this job:", *problems])
    )


def conflicts(keywords: Features, others: Features | None = None) -> list[str]:
    """Why `keywords` cannot go with `others`, or else with each other."""
    others = keywords if others is None else others
    found = (
        message.format(a=keywords[a], b=others[b])
        for firsts, seconds, message in _CONFLICTS
        for a in firsts.split()
        for b in seconds.split()
        if a in keywords and b in others
    )
    return list(dict.fromkeys(found))


def unverifiable_rule(rule: Rule) -> Iterator[str]:
    if not any(rule_uses(rule, name) for name in VERIFIABLE_RULES):
        name = aggregator_name(rule)
        why = _WHY_UNVERIFIABLE.get(name, "is no weighted sum of the gradients")
        yield f"verify=True cannot check rule {name}: it {why}. Use one of {', '.join(VERIFIABLE_RULES)}."


def framework_problems(model: object, optimizers: Sequence[object]) -> list[str]:
    """Frameworks are known by their classes' modules, so that none has to be installed."""
    parts = [model, *optimizers, *(getattr(optimizer, "optimizer", None) for optimizer in optimizers)]
    packages = {kind.__module__.partition(".")[0] for part in parts for kind in type(part).__mro__}
    return [problem for package, problem in _OTHER_FRAMEWORKS.items() if package in packages]


def optimizer_problems(model: object, optimizers: Sequence[object]) -> Iterator[str]:
    if not optimizers:
        yield "The second argument must be the torch optimizer, or a list of them."
    ours = set(map(id, model.parameters())) if isinstance(model, nn.Module) else set()
    for optimizer in map(innermost, optimizers):
        if not isinstance(optimizer, torch.optim.Optimizer):
            yield f"The second argument must be the torch optimizer, not {type(optimizer).__name__}."
        elif not takes_step_hooks(optimizer):
            yield f"{type(optimizer).__name__} takes no step hooks. Pass the torch optimizer that it wraps."
        elif ours and ours.isdisjoint(map(id, parameters_of(optimizer))):
            yield "The optimizer holds none of this model's parameters. Pass the one that trains it."


def parameter_problems(module: nn.Module) -> Iterator[str]:
    sparse = [
        f"{name}.weight".lstrip(".")
        for name, table in module.named_modules()
        if isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.sparse and table.weight.requires_grad
    ]
    if sparse:
        yield f"Sparse gradients cannot be aggregated: {listed(sparse)}. Use sparse=False."
    if odd := [
        name for name, value in module.named_parameters() if value.requires_grad and value.dtype not in DTYPES
    ]:
        yield f"Only float32, float64, bfloat16 and float16 can be aggregated, unlike {listed(odd)}."
