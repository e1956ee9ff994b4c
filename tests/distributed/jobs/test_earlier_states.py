"""A job's state in the formats of earlier releases still loads, with its verdicts."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.distributed.jobs.jobs import Job, same_on_all
from tests.processes import run_processes

TESTS = Path(__file__).parents[2]
NAMED = {"worker": 1, "since": 0, "step": 1, "kind": "distance", "reason": "it is far", "parameters": []}


def of_this_job(name, job):
    """The golden files are of other hosts, and those with a verdict are of workers with names."""
    state, now = torch.load(next(TESTS.rglob(name)), weights_only=True), job.guard.state_dict()
    verdict = {**(state["verdicts"] or [NAMED])[0], "worker": 1}
    state |= {key: now[key] for key in ("workers", "seats", "shard")} | {"verdicts": (verdict,)}
    return {"owed": 0, "origin": None} | state | {"previous": None, "momentum": None}


@pytest.mark.parametrize(
    ("n", "width", "names", "verify"),
    [(5, 40, ["guard-v1.pt", "guard-v2.pt"], False), (3, 600, ["verified-v1.pt"], True)],
    ids=["plain", "verified"],
)
def test_the_named_rank_stays_out(tmp_path, n, width, names, verify):
    rows = torch.randn(n, width, generator=torch.Generator().manual_seed(0)) + 1

    def work(rank):
        updates = []
        for name in names:
            direct, distributed = (Job(torch.distributed.group.WORLD, (width,), verify=verify) for _ in "ab")
            direct.guard.load_state_dict(state := of_this_job(name, direct))
            dcp.save({"guard": state}, checkpoint_id=tmp_path / name)
            dcp.load({"guard": distributed.guard}, checkpoint_id=tmp_path / name)
            for job in direct, distributed:
                updates.append(job.step(rows))
                assert job.guard.named[1].reason == state["verdicts"][0]["reason"]
                assert job.guard.summary()["steps"] == state["steps"] + 1
        return torch.stack(updates)

    for update in same_on_all(run_processes(n, work)):
        torch.testing.assert_close(update, rows[torch.arange(n) != 1].mean(0))
