"""The cases of the robustness benchmark."""

from dataclasses import dataclass

from gradward._sim.arena import NO_ATTACK, RunSettings
from gradward._sim.attacks import ATTACKS

WORKERS = 16
STEPS = 600
MINORITIES = (3, 6)
SKEWS = (0.5, 0.1)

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

    def __str__(self) -> str:
        return f"{self.attack} bad={self.bad} " + (
            f"dirichlet={self.dirichlet}" if self.dirichlet else "equal"
        )

    def settings(self, seed: int) -> RunSettings:
        return RunSettings(
            workers=WORKERS,
            attackers=self.bad,
            steps=STEPS,
            dirichlet=self.dirichlet,
            iid=self.dirichlet is None,
            seed=seed,
        )


CASES = (
    Case(),
    *(Case(attack, bad) for bad in MINORITIES for attack in (*ATTACKS, *VARIANTS)),
    *(
        case
        for skew in SKEWS
        for case in (Case(dirichlet=skew), *(Case(attack, 3, skew) for attack in ON_UNEQUAL_DATA))
    ),
)
