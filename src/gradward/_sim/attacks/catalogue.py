"""Every attack by name."""

from gradward._base.errors import ConfigError, unknown
from gradward._base.options import parse_call
from gradward._sim.attacks import adaptive, faults, framing, hardware, omniscient, poisoning
from gradward._sim.attacks.base import Attack, Schedule, Tactic, Trigger
from gradward._sim.attacks.options import checked_options, declared_options

ATTACKS: dict[str, type[Tactic]] = {
    "scaling": faults.Scaling,
    "sign_flip": faults.SignFlip,
    "noise": faults.Noise,
    "nan": faults.NotFinite,
    "bit_flip": faults.BitFlip,
    "zero": faults.Zero,
    "stale": faults.Stale,
    "targeted": omniscient.Targeted,
    "ipm": omniscient.InnerProduct,
    "ipm_search": adaptive.InnerProductSearch,
    "alie": omniscient.LittleIsEnough,
    "alie_search": adaptive.LittleIsEnoughSearch,
    "min_max": omniscient.MinMax,
    "min_sum": omniscient.MinSum,
    "fang": omniscient.FangTrim,
    "fang_krum": omniscient.FangKrum,
    "adaptive": adaptive.Adaptive,
    "adaptive_reverse": adaptive.AdaptiveReverse,
    "mimic": omniscient.Mimic,
    "faint_bias": omniscient.FaintBias,
    "label_flip": poisoning.LabelFlip,
    "backdoor": poisoning.Backdoor,
    "model_replacement": poisoning.ModelReplacement,
    "neurotoxin": poisoning.Neurotoxin,
}
# These need the model, text or a copy of the guard, which only the arena gives.
ARENA_ATTACKS: dict[str, type[Tactic]] = {
    "activation_fault": hardware.ActivationFault,
    "backward_fault": hardware.BackwardFault,
    "tensor_scaling": hardware.TensorScaling,
    "norm_bias": hardware.NormBias,
    "permuted_tokens": poisoning.PermutedTokens,
    "adam_backdoor": poisoning.AdamBackdoor,
    "frame": framing.Frame,
    "shield": framing.Shield,
}


def make_attack(spec: str, *, seed: int, trigger: Trigger | None = None, in_arena: bool = False) -> Attack:
    """The attack that `spec` names, such as `"alie(z=1.5, start=100)"`, ready for one run.

    Two attacks with the same spec and seed forge the same gradients from the same views.
    """
    name, given = parse_call(spec)
    if name in ARENA_ATTACKS and not in_arena:
        raise ConfigError(f"The attack {name!r} runs only in `gradward arena`.")
    kinds = ATTACKS | ARENA_ATTACKS if in_arena else ATTACKS
    if name not in kinds:
        raise unknown("attack", name, kinds)
    kind = kinds[name]
    known = declared_options(kind) | declared_options(Schedule)
    for key in given:
        if key not in known:
            raise unknown(f"option of {name}", key, known)
    tactic = kind(seed=seed, trigger=trigger or Trigger(), **checked_options(kind, name, given))
    return Attack(spec.strip(), tactic, Schedule(**checked_options(Schedule, name, given)))
