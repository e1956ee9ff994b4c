"""Every attack by name."""

from gradward._base.errors import unknown
from gradward._base.options import parse_call
from gradward._sim.attacks import adaptive, faults, informed, options, poisoning, searched, tailored
from gradward._sim.attacks.base import Attack, Schedule, Tactic
from gradward._sim.attacks.trigger import Trigger

ATTACKS: dict[str, type[Tactic]] = {
    "scaling": faults.Scaling,
    "sign_flip": faults.SignFlip,
    "noise": faults.Noise,
    "nan": faults.NotFinite,
    "bit_flip": faults.BitFlip,
    "zero": faults.Zero,
    "stale": faults.Stale,
    "targeted": informed.Targeted,
    "ipm": informed.InnerProduct,
    "ipm_search": searched.InnerProductSearch,
    "alie": informed.LittleIsEnough,
    "alie_search": searched.LittleIsEnoughSearch,
    "min_max": tailored.MinMax,
    "min_sum": tailored.MinSum,
    "fang": tailored.FangTrim,
    "fang_krum": tailored.FangKrum,
    "adaptive": adaptive.Adaptive,
    "adaptive_reverse": adaptive.AdaptiveReverse,
    "mimic": informed.Mimic,
    "faint_bias": informed.FaintBias,
    "label_flip": poisoning.LabelFlip,
    "backdoor": poisoning.Backdoor,
    "model_replacement": poisoning.ModelReplacement,
    "neurotoxin": poisoning.Neurotoxin,
}


def make_attack(spec: str, *, seed: int, trigger: Trigger | None = None) -> Attack:
    """The attack that `spec` names, such as `"alie(z=1.5, start=100)"`, ready for one run.

    Two attacks with the same spec and seed forge the same rows from the same views.
    """
    name, given = parse_call(spec)
    if name not in ATTACKS:
        raise unknown("attack", name, ATTACKS)
    kind = ATTACKS[name]
    known = options.declared(kind) | options.declared(Schedule)
    for key in given:
        if key not in known:
            raise unknown(f"option of {name}", key, known)
    tactic = kind(seed=seed, trigger=trigger or Trigger(), **options.select(kind, name, given))
    return Attack(spec.strip(), tactic, Schedule(**options.select(Schedule, name, given)))
