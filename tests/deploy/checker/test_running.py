import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradward
from gradward._deploy import check
from tests.deploy.checker.projects import protected, write
from tests.processes import run_processes


def test_a_running_job_is_judged_by_its_own_facts_on_one_rank_alone(tmp_path):
    launch = "torchrun --nnodes 9 --nproc-per-node 8 train.py"
    script = write(tmp_path, {"train.py": protected("nccl"), "run.sh": launch}) / "train.py"

    def job(rank):
        reports = {}

        def note(moment):
            if rank == 1:  # A collective here would never end.
                reports[moment] = dict(check(script))

        def wrapped():
            model = DistributedDataParallel(torch.nn.Linear(2, 2))
            return model, torch.optim.SGD(model.parameters(), lr=0.1)

        first = wrapped()
        note("bare")
        guards = [gradward.protect(*first)]
        note("guarded")
        second = wrapped()
        note("half")
        os.environ |= {"GRADWARD_MODE": "watch", "LOCAL_WORLD_SIZE": "1"}
        guards.append(gradward.protect(*second))
        del os.environ["GRADWARD_MODE"]
        note("watching")
        return reports

    reports = run_processes(3, job)[1]
    failing = {
        moment: {each["id"] for each in report["findings"] if each["severity"] != "low"}
        for moment, report in reports.items()
    }
    assert failing == {
        "bare": {"undefended-reduction"},
        "guarded": set(),
        "half": {"undefended-reduction"},
        "watching": {"guard-off", "plaintext-channel"},
    }
    guarded = reports["guarded"]
    assert guarded["job"].pop("store").startswith("file://")
    assert "gloo" in guarded["job"].pop("backend")
    assert guarded["job"] == {"workers": 3, "guards": ["collective"]}
    assert [row["channel"] for row in guarded["channels"] if row["used"]] == ["Gloo"]
    assert guarded["topologies"]["workers"] == 3
    assert guarded["advisories"]["status"] == "not checked"


def test_the_real_stores_address_is_reported(tmp_path):
    script = write(tmp_path, {"a.py": ""}) / "a.py"

    def job(_):
        dist.destroy_process_group()
        store = dist.TCPStore("127.0.0.1", 0, 1, True)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        return store.port, check(script)["findings"]

    ((port, findings),) = run_processes(1, job)
    assert [each["id"] for each in findings] == ["open-store"]
    assert f"tcp://127.0.0.1:{port}" in findings[0]["message"]
