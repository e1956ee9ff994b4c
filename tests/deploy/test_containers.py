"""The manifests' own commands, probes and mounts, with the keys that the docs make."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from gradward import _cli
from tests.commands import output_of
from tests.deploy import containers
from tests.deploy.manifests import (
    DEPLOY,
    ROOT,
    WORKERS,
    from_compose,
    from_kubernetes,
    instructions,
    kubernetes,
)
from tests.deploy.tunnels import run_on, socket_on
from tests.distributed.liveness.hosts import wired
from tests.server.jobs import WAIT, until

SERVER, STEPS = "gradward-server", 12
STOP = getattr(signal, instructions("STOPSIGNAL")[0])
PAGE = (ROOT / "docs/deployment.md").read_text()


def gradward(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        _cli.main(list(map(str, arguments)))


@pytest.fixture
def keys(tmp_path, monkeypatch):
    (folder := tmp_path / "keys").mkdir()
    monkeypatch.chdir(folder)
    for line in re.findall(r"^gradward (.*)$", PAGE.split("\n### Keys")[1].split("\n#")[0], re.MULTILINE):
        gradward(*shlex.split(line, comments=True))
    (folder / "job.toml").write_text(
        (DEPLOY / "job.toml").read_text().replace("steps = 200", f"steps = {STEPS}\ndeadline = 1")
    )
    monkeypatch.undo()
    return folder


@pytest.fixture
def cluster(tmp_path):
    with wired([SERVER, *WORKERS]) as keeper, contextlib.ExitStack() as stack:

        class Cluster:
            def start(self, container, host):
                for source, writable in container.mounts.values():
                    if source and writable:
                        source.mkdir(exist_ok=True)
                process = containers.start(container, keeper, host, tmp_path, SERVER)
                stack.callback(process.kill)
                return process

            def probe(self, container, host):
                """The set of what the container's probes say."""
                return {self._passes(each, host) for each in container.probes}

            def _passes(self, probe, host):
                if isinstance(probe, list):
                    return run_on(keeper, host, *probe).returncode == 0
                with socket_on(keeper, WORKERS[-1]) as kubelet:
                    kubelet.settimeout(WAIT)
                    return kubelet.connect_ex(("192.0.2.1", probe)) == 0

        yield Cluster()


def project(folder, *files):
    """As the kubelet writes a secret, and later changes it: links through one link that it swaps."""
    folder.mkdir(parents=True, exist_ok=True)
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for file in files:
        Path(shutil.copy(file, version)).chmod(0o440)
        if not (folder / file.name).is_symlink():
            (folder / file.name).symlink_to(f"..data/{file.name}")
    (folder / "..next").symlink_to(version.name)
    os.replace(folder / "..next", folder / "..data")


def kinds(run):
    log = run / "audit.jsonl"
    return re.findall(r'"kind":"(\w+)"', log.read_text()) if log.exists() else []


def ended(process):
    output, errors = process.communicate(WAIT)
    return process.returncode, output + errors


def finish(server, *workers):
    (said,) = set(map(output_of, workers))
    assert "accuracy" in said
    server.send_signal(STOP)  # Or it would stay a while for the fourth worker.
    assert f"Finished after {STEPS} steps" in output_of(server)


def test_kubernetes_pods_outlast_an_eviction_and_see_a_revocation(keys, cluster, tmp_path):
    objects, run = tmp_path / "objects", tmp_path / "gradward-run/run"
    for name in "hub", *WORKERS:
        project(objects / name, *(keys / name).iterdir())
    project(objects / "signing", keys / "job.key")
    project(objects / "job", keys / "job.toml")
    hub = from_kubernetes(kubernetes("server.yaml"), objects, tmp_path)
    pods = {name: from_kubernetes(kubernetes("worker.yaml", name), objects, tmp_path) for name in WORKERS}
    assert cluster.probe(hub, SERVER) == cluster.probe(pods["alder"], "alder") == {False}

    server, first = cluster.start(hub, SERVER), cluster.start(pods["alder"], "alder")
    until(lambda: "joined" in kinds(run) or server.poll() is not None)
    assert cluster.probe(hub, SERVER) == cluster.probe(pods["alder"], "alder") == {True}, ended(server)
    assert not {"turned_away", "honeypot"} & set(kinds(run))

    gradward("ca", "revoke", "elm", "--ca", keys / "ca")
    shutil.copy(keys / "ca/crl.pem", keys / "hub")
    project(objects / "hub", *(keys / "hub").iterdir())
    code, said = ended(cluster.start(pods["elm"], "elm"))
    assert (code, "revoked" in said) == (1, True), said

    server.send_signal(STOP)
    code, said = ended(server)
    assert code == 3, said  # With 0 the Job would count as complete.

    server = cluster.start(hub, SERVER)
    finish(server, first, *(cluster.start(pods[name], name) for name in ("birch", "cedar")))
    gradward("audit", "verify", run, "--key", keys / "job.key.pub")
    assert (run / "model.safetensors").is_file()


def test_compose_services_train_and_the_operator_gets_in(keys, cluster, tmp_path):
    services = {name: from_compose(name, keys, tmp_path) for name in (SERVER, "admin", *WORKERS)}
    hub = services[SERVER]
    (settings,) = (target for target, (source, _) in hub.mounts.items() if source == DEPLOY / "job.toml")
    hub.mounts[settings] = keys / "job.toml", False
    assert cluster.probe(hub, SERVER) == {False}

    server, first = cluster.start(hub, SERVER), cluster.start(services["alder"], "alder")
    until(lambda: "joined" in kinds(tmp_path / "run/run") or server.poll() is not None)
    assert cluster.probe(hub, SERVER) == cluster.probe(services["alder"], "alder") == {True}, ended(server)
    assert re.search(r"alder +active", output_of(cluster.start(services["admin"], "elm")))
    finish(server, first, *(cluster.start(services[name], name) for name in ("birch", "cedar")))
