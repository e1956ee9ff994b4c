import pytest

from gradward._sim.demo.plan import DemoPlan


@pytest.fixture
def plan() -> DemoPlan:
    return DemoPlan(
        topology="ddp",
        workers=5,
        attackers=2,
        attack="scaling",
        rule="trimmed_mean",
        f=2,
        dataset="digits",
        data_dir=None,
        steps=8,
        seed=0,
    )
