"""The manual's Python examples, run as they are written: on three real ranks, or against a real server."""

import dataclasses
import itertools
import os
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gradward
from gradward import _cli
from gradward._sim.attacks.base import Tactic, View
from gradward._sim.attacks.options import number
from gradward.data import CheckedDataset, KeyedSampler
from tests.data.scanner.sets import blobs, encoded, write
from tests.distributed.jobs.jobs import batch, loss_of, network
from tests.docs.pages import examples
from tests.ports import free_port
from tests.processes import run_processes
from tests.server.jobs import Site, parts, together

IMPORTS = {"gradward": gradward, "torch": torch, "nn": nn, "F": nn.functional, "Tensor": torch.Tensor} | {
    each.__name__: each
    for each in (DistributedDataParallel, DistributedSampler, DataLoader, KeyedSampler, Tactic, View, number)
}
OF_A_WORKER = examples("link = gradward.connect(")
OF_A_TRAINER = examples("Trainer(", "accelerator.", "gradward.flower")  # Run where those are imported.


def script_around(source, rank, port):
    """The names that an example expects to find."""
    model, data = network(), TensorDataset(*batch(0, rank, 4096))
    if "guard" in source and "DistributedDataParallel(" not in source:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = IMPORTS | {
        "model": model,
        "optimizer": optimizer,
        "rank": rank,
        "dataclass": dataclasses.dataclass,
    }
    names |= {
        "data": data,
        "dataset": CheckedDataset(data),
        "loader": DataLoader(data, 32),
        "preprocess": lambda image: torch.zeros(3, 224, 224),
    }
    names |= {
        "rows": torch.randn(16, 8),
        "step": 2,
        "steps": 3,
        "batch_for": lambda at, step: batch(step, at),
    }
    names |= {
        "loss": 1.0,
        "accuracy": 0.9,
        "state": {},
        "path": Path("job.pt"),
        "partial": Path("job.partial"),
    }
    names |= {"url": f"http://127.0.0.1:{port}/hook", "siem": f"udp://127.0.0.1:{port}"}
    names |= {"epochs": 1, "cross_entropy": nn.functional.cross_entropy}
    if "make_private(" in source:
        names["loader"] = DataLoader(data, 1024)
    if "scan(" in source:
        model.backbone, names["dataset"] = nn.Linear(12, 4), TensorDataset(*batch(0, 0, 200))
    if "sampler.seen(" in source:
        named = {5: gradward.Verdict(5, 2, 4, "distance", "it is far off", ())}
        names |= {"sampler": KeyedSampler(data, key="order.key"), "guard": SimpleNamespace(named=named)}
    elif "guard." in source and "guard = " not in source:
        names["guard"] = gradward.protect(model, optimizer)
    return names


def run(source, rank, port):
    names = script_around(source, rank, port)
    exec(source.replace("9464", str(port)).replace("check()", "check('train.py')"), names)
    if "gradward.protect(" in source and not isinstance(guard := names["guard"], gradward.Guard):
        if not guard.summary()["protected_steps"]:
            loss_of(names["model"], 0, 0 if "redundancy" in source else rank).backward()
            names["optimizer"].step()
        assert guard.summary()["protected_steps"]
        guard.close()


def test_the_examples_for_a_job_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "images", {f"{at % 2}/{at}.png": encoded(image) for at, image in enumerate(blobs(6)[0])})
    write(tmp_path, {"train.py": "import gradward\n"})
    for line in (
        *(f"keygen {name}.key" for name in ("job", "order", "data")),
        "data sign images --key data.key --out v1.json",
    ):
        with pytest.raises(SystemExit, match=r"^0$"):
            _cli.main(line.split())
    chosen = [each for each in examples() if each not in OF_A_WORKER + OF_A_TRAINER]
    assert len(chosen) > 15

    def work(rank):
        os.chdir(tmp_path)
        for source in chosen:
            try:
                if rank == 0 or "guard" in source:
                    run(source, rank, port)
            except BaseException as error:
                error.add_note(source)
                raise
            dist.barrier()

    # Alerts go to the port on which the same example serves its metrics, and so to no stranger.
    port = free_port()
    with socket.socket(type=socket.SOCK_DGRAM) as deaf:
        deaf.bind(("127.0.0.1", port))
        run_processes(3, work)


@pytest.mark.parametrize("source", OF_A_WORKER, ids=range(len(OF_A_WORKER)))
def test_a_workers_example_runs(source, tmp_path, monkeypatch):
    site = Site(tmp_path)
    monkeypatch.chdir(site.credentials("alder").parent)
    masked = "secure_groups" in source
    settings = {"workers": 3, "secure_groups": 3} if masked else {"workers": 1}
    with site.serving(parts(network), steps=2, **settings) as job:
        names = script_around("", 0, 0) | {"address": site.address, "batches": itertools.repeat(batch(0, 0))}
        mates = [partial(site.connect, name, network) for name in ("birch", "cedar") if masked]
        _, *joined = together(partial(exec, source.replace("hub:7420", site.address), names), *mates)
        assert "alder" in job.members.joined
        assert job.finished == ("step()" in source)
        for link in names["link"], *(each[0] for each in joined):
            link.close()
