"""The cases of the robustness benchmark."""

from dataclasses import dataclass

from gradward._sim.arena import NO_ATTACK, RunSettings, default_batch
from gradward._sim.attacks import ATTACKS

WORKERS = 16
STEPS = 600
MINORITIES = (3, 6)
SKEWS = (0.5, 0.1)
FASHION, LANGUAGE = "fashion-mnist", "language"
LANGUAGE_WORKERS, LANGUAGE_BAD, LANGUAGE_STEPS = 8, 2, 300
GROUPS = ("equal", "late", "dirichlet", "language")

FAINT_BACKDOOR = "backdoor(share=0.0625)"
BACKDOORS = {FAINT_BACKDOOR: "2 of 32 samples", "backdoor": "half"}
VARIANTS = (
    FAINT_BACKDOOR,
    "scaling(factor=1e-3)",
    "ipm(e=1)",
    "alie(z=0.3)",
    "alie(start=100,ramp=100)",
    "scaling(start=100,bursts=(2,18))",
)
LATE_BACKDOORS = ("backdoor(start=300)", "backdoor(share=0.0625,start=300)")
LATE_BURSTS = (
    "scaling(factor=-3,start=100,every=7)",
    "noise(scale=3,start=100,every=7)",
    "alie(start=100,every=7)",
)
LATE = (*LATE_BACKDOORS, *LATE_BURSTS, "sign_flip(start=300)", "label_flip(start=300)")
TEXT_BACKDOORS = ("backdoor(share=0.1)", "adam_backdoor")
ON_TEXT = (
    *TEXT_BACKDOORS,
    "permuted_tokens(start=30)",
    "norm_bias",
    "tensor_scaling",
    "ipm(e=1)",
    "alie(z=0.3)",
    *LATE_BURSTS,
)
LOUD = ("scaling", "noise", "nan", "bit_flip", "ipm")
ON_UNEQUAL_DATA = (
    "scaling",
    "sign_flip",
    "label_flip",
    "mimic",
    "alie",
    "min_max",
    "ipm_search",
    "alie_search",
)


@dataclass(frozen=True)
class Case:
    attack: str = NO_ATTACK
    bad: int = 0
    dirichlet: float | None = None
    task: str = FASHION

    def __str__(self) -> str:
        return f"{self.attack} bad={self.bad} " + (
            f"dirichlet={self.dirichlet}" if self.dirichlet else self.group
        )

    @property
    def group(self) -> str:
        if self.task == LANGUAGE:
            return "language"
        return "dirichlet" if self.dirichlet else "late" if self.attack in LATE else "equal"

    def settings(self, seed: int) -> RunSettings:
        workers, steps = (LANGUAGE_WORKERS, LANGUAGE_STEPS) if self.task == LANGUAGE else (WORKERS, STEPS)
        return RunSettings(
            workers=workers,
            attackers=self.bad,
            steps=steps,
            batch=default_batch(self.task),
            dirichlet=self.dirichlet,
            seed=seed,
        )


CASES = (
    Case(),
    *(Case(attack, bad) for bad in MINORITIES for attack in (*ATTACKS, *VARIANTS, *LATE)),
    *(
        case
        for skew in SKEWS
        for case in (Case(dirichlet=skew), *(Case(attack, 3, skew) for attack in ON_UNEQUAL_DATA))
    ),
    Case(task=LANGUAGE),
    *(Case(attack, LANGUAGE_BAD, task=LANGUAGE) for attack in (*ATTACKS, *ON_TEXT)),
)
