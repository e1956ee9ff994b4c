"""`gradward serve` as a real process: across machines, killed, and for many steps."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.distributed.liveness.hosts import move_to, wired
from tests.server.jobs import WAIT, Site, together, until

ROOT = Path(__file__).parents[2]


def output(process, code=0):
    out, errors = process.communicate(2 * WAIT)
    assert process.returncode == code, errors
    return out


def logged(run_dir, kind):
    path = run_dir / "audit.jsonl"
    return path.read_text().count(f'"kind":"{kind}"') if path.exists() else 0


def test_the_how_to_works_on_four_machines(tmp_path, start):
    commands = re.findall(r"^(\w+)\$ (.*)$", (ROOT / "docs/server.md").read_text(), re.MULTILINE)
    hosts, running, said = list(dict.fromkeys(host for host, _ in commands)), {}, {}
    hosts += {host for _, line in commands for host in re.findall(r"(\w+):server/", line)} - set(hosts)
    for host in hosts:
        shutil.copytree(
            ROOT / "examples/server", tmp_path / host, ignore=shutil.ignore_patterns("__pycache__")
        )
    with wired(hosts) as keeper:
        for host, line in commands:
            program, *words = shlex.split(line)
            if program == "scp":
                source, target = tmp_path / host / words[-2], tmp_path / words[-1].partition(":")[0]
                copy = partial(shutil.copytree, dirs_exist_ok=True) if "-r" in words else shutil.copy
                copy(source, target / source.name)
                continue
            if words[0] == "admin":
                until(lambda: logged(tmp_path / "hub/runs/job", "joined") == 2)
            if words[0] == "audit":
                said |= {host: output(process) for host, process in running.items()}
            module = words.pop(0).removesuffix(".py") if program == "python" else program
            arguments = [word for word in words if word != "&"]
            process = start(module, *arguments, cwd=tmp_path / host, prepare=partial(_move, keeper, host))
            if "&" in words:
                running[host] = process
            else:
                said[words[0]] = output(process)
    assert re.search(r"waiting for workers.*3 are needed.*alder +active", said["admin"], re.DOTALL)
    assert "Finished after 200 steps" in said["hub"]
    assert said["alder"] == said["birch"] == said["cedar"]
    assert float(re.findall(r"accuracy: ([\d.]+)%", said["cedar"])[0]) > 92
    assert "intact" in said["audit"].lower()
    addresses = re.findall(r'"address":"(192\.0\.2\.\d)', (tmp_path / "hub/runs/job/audit.jsonl").read_text())
    assert len(set(addresses)) == 3
    assert not (tmp_path / "hub/cedar/key.pem").exists()


def _move(keeper, host):
    move_to(keeper, host)
    sys.path.insert(0, os.getcwd())  # As `python worker.py` would.


def test_after_kill_9_at_any_moment_the_job_ends_as_if_nothing_had_happened(site, serve, tmp_path):
    # With a checkpoint at each step, most moments are in the middle of writing one.
    settings = {"steps": 40, "workers": ["w0", "w1", "w2"], "guard": {"seed": 0}, "checkpoints": {"every": 1}}

    def kill_and_restart():
        for pause, number in (
            (0, signal.SIGKILL),
            (0.002, signal.SIGTERM),
            (0.004, signal.SIGKILL),
            (0.009, signal.SIGKILL),
        ):
            server, before = serve(**settings), logged(site.run_dir, "step")
            until(lambda before=before: logged(site.run_dir, "step") > before + 1)
            time.sleep(pause)
            server.send_signal(number)
            if number == signal.SIGTERM:
                assert json.loads(output(server, 3))["finished"] is False
            server.communicate(WAIT)
        return json.loads(output(serve(**settings)))

    result, model, *_ = together(kill_and_restart, *site.workers(3))
    assert (result["finished"], result["step"], result["named"]) == (True, 40, {})
    with (calm := Site(tmp_path / "calm")).serving(**settings | {"checkpoints": {}}):
        expected = together(*calm.workers(3))[0]
    assert torch.equal(model.weight, expected.weight)
    assert torch.equal(load_file(result["model"])["weight"], expected.weight)
    assert not [path for path in site.run_dir.rglob(".*") if path.suffix != ".lock"]
    assert logged(site.run_dir, "resumed") == 4


def test_memory_stays_flat_over_500_steps_with_reconnects(site, serve):
    server, sizes = serve(workers=8, steps=501), {}

    def work(rank):
        link, model, _ = site.connect(f"w{rank}")
        session, generator = link._session, torch.Generator().manual_seed(rank)
        with link:
            while not link.finished:
                if link.step % 40 == 5 * rank:
                    session._client.close()
                if rank == 0 and link.step >= 50:
                    sizes[link.step] = psutil.Process(server.pid).memory_info().rss
                session.exchange(
                    [model.weight.detach() + torch.randn(8, generator=generator), torch.zeros(1)]
                )

    for rank in range(8):
        site.credentials(f"w{rank}")
    together(*(partial(work, rank) for rank in range(8)), wait=3 * WAIT)
    assert json.loads(output(server))["named"] == {}
    assert max(sizes.values()) < 1.1 * sizes[50]
    assert logged(site.run_dir, "late") == 0
