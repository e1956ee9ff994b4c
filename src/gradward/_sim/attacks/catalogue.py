"""Every attack by name."""

from gradward._base.errors import unknown
from gradward._base.options import parse_call
from gradward._sim.attacks import adaptive, faults, omniscient, poisoning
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


def make_attack(spec: str, *, seed: int, trigger: Trigger | None = None) -> Attack:
    """The attack that `spec` names, such as `"alie(z=1.5, start=100)"`, ready for one run.

    Two attacks with the same spec and seed forge the same gradients from the same views.
    """
    name, given = parse_call(spec)
    if name not in ATTACKS:
        raise unknown("attack", name, ATTACKS)
    kind = ATTACKS[name]
    known = declared_options(kind) | declared_options(Schedule)
    for key in given:
        if key not in known:
            raise unknown(f"option of {name}", key, known)
    tactic = kind(seed=seed, trigger=trigger or Trigger(), **checked_options(kind, name, given))
    return Attack(spec.strip(), tactic, Schedule(**checked_options(Schedule, name, given)))
