"""Whole jobs over real TLS, whose workers' evidence is signed under a test's root."""

import json

import pytest

import gradward
from gradward import _cli
from gradward._evidence import write_report
from gradward._server.identity.authority import Authority
from tests.server.attestation.confidential.hardware import install, on, simulate
from tests.server.attestation.confidential.makers import (
    AMD,
    NVIDIA,
    OTHER,
    PAST,
    SGX,
    TDX,
    Amd,
    Intel,
    policy_table,
)
from tests.server.jobs import WAIT, loss_on, together, until


@pytest.fixture(autouse=True)
def hardware(tmp_path, monkeypatch):
    return simulate(monkeypatch, tmp_path / "devices")


def refusal(site, name, machine, gpus=()):
    install(machine, gpus)
    with pytest.raises(gradward.RefusedError) as caught:
        site.connect(name)
    return caught.value.reason.removeprefix("attestation:")


def replaying(maker, original):
    """A machine that gives the latest report of another."""
    machine, latest, report = maker.machine(), [], original.report
    original.report = lambda *asked: latest.append(report(*asked)) or latest[-1]
    machine.report, machine.table = (lambda *_: latest[-1]), getattr(original, "table", None)
    return machine


def step(worker):
    _, model, optimizer = worker
    loss_on(model, "w", 0).backward()
    optimizer.step()


@pytest.mark.parametrize("maker", [AMD, TDX, SGX], ids=lambda maker: maker.kind)
def test_each_bad_worker_is_refused_for_its_own_reason_and_the_job_goes_on(site, maker):
    amd, own, garbled = maker is AMD, maker.machine(), maker.machine()
    copier, garbled.report = replaying(maker, own), lambda *_: b"\xff" * 40_000
    bad = {
        "wrong-worker": copier,
        "debug-guest": maker.machine(**{"policy": 0xB0000} if amd else {"debug": True}),
        "old-firmware": maker.machine(**{"snp": 7} if amd else {"level": 3}),
        "untrusted-root": (Amd() if amd else Intel(maker.kind)).machine(),
        "measurement-changed": maker.machine(measurement=OTHER),
        "malformed": garbled,
    }
    table = policy_table(site.folder, maker, **{"min_tcb": {"milan": {"snp": 8}}} if amd else {})
    with site.serving(workers=1, steps=2, attestation=table) as job:
        install(own)
        worker = site.connect("w")
        step(worker)
        assert [refusal(site, name, machine) for name, machine in bad.items()] == list(bad)
        assert refusal(site, "w", copier) == "replayed"
        step(worker)
        assert (job.finished, job.members.joined) == (True, ["w"])
    logged = [record["data"]["reason"] for record in site.records("attestation_failed")]
    assert logged == [f"attestation:{reason}" for reason in (*bad, "replayed")]
    (attested,) = (record["data"] for record in site.records("attested"))
    assert (attested["method"], attested["measurement"]) == (maker.kind, maker.measurement)


def test_a_served_job_with_gpus_shows_how_each_worker_was_attested(site, serve, capsys):
    def status():
        options = "--server", site.address, "--credentials", str(site.credentials("ops", "operator"))
        with pytest.raises(SystemExit, match=r"^0$"):
            _cli.main(["admin", "status", *options])
        return capsys.readouterr().out

    shown = []
    server = serve(steps=3, attestation=policy_table(site.folder, TDX, gpu=policy_table(site.folder, NVIDIA)))
    until(lambda: (site.run_dir / "checkpoints").exists() or server.poll() is not None)
    assert server.poll() is None, server.communicate()
    assert refusal(site, "late", TDX.machine(), [NVIDIA.machine(values=[OTHER])]) == "gpu-measurement-changed"
    looking = site.worker("w0", lambda link, _: link.step == 1 and shown.append(status()))
    workers = {8: looking, 2: site.worker("w1"), 1: site.worker("w2")}
    together(
        *(
            on(TDX.machine(), work, [NVIDIA.machine() for _ in range(count)])
            for count, work in workers.items()
        )
    )
    out, errors = server.communicate(WAIT)
    assert json.loads(out)["finished"], errors
    assert "attested by tdx (status UpToDate), with 8 GPUs. Not checked: root, kernel, gpu-root" in errors
    assert "attestation: tdx with 2 GPUs (not checked: root, kernel, gpu-root" in shown[0]
    report = write_report(site.run_dir)
    rows = {
        row["worker"]: (row["method"], row["gpus"], row["refused"])
        for row in report.document()["attestation"]
    }
    assert rows == {"late": (None, None, "gpu-measurement-changed")} | {
        f"w{at}": ("tdx", count, None) for at, count in enumerate(workers)
    }
    assert report.attestation.startswith("Passed: 3 workers (tdx with GPUs). Not checked: root, kernel")
    assert "does not pin both rtmr1 and rtmr2" in report.path.read_text()


def test_a_worker_that_comes_to_trust_another_ca_loses_its_session(site):
    """Its owner could otherwise pose as the server, learn the token, and send gradients in its name."""
    Authority.init(site.folder / "owners")
    with site.serving(workers=1, steps=9, attestation=policy_table(site.folder, AMD)):
        install(AMD.machine())
        worker = site.connect("w")
        with worker[0]:
            step(worker)
            roots = site.folder / "w/ca.pem"
            roots.write_bytes(roots.read_bytes() + (site.folder / "owners/ca.pem").read_bytes())
            with pytest.raises(gradward.RefusedError, match="trusts a CA that the server does not"):
                step(worker)
        assert refusal(site, "w", AMD.machine()) == "foreign-ca"


def test_a_running_server_takes_up_new_collateral(site):
    table = policy_table(site.folder, SGX)
    (file := site.folder / table["trust"][0]).write_bytes(SGX.collateral(end=PAST))
    with site.serving(workers=1, steps=1, attestation=table) as job:
        assert "good until 2020-01-31" in until(lambda: site.heard("collateral_due"))[0].message
        assert refusal(site, "w", SGX.machine()) == "stale-collateral"
        file.write_bytes(SGX.collateral())
        until(lambda: not site.server._warned)
        site.worker("w")()
        assert job.finished


def test_a_worker_without_the_hardware_stops_and_offers_nothing_weaker(site, hardware):
    hardware.rmdir()
    with site.serving(workers=1, attestation=policy_table(site.folder, TDX)) as job:
        with pytest.raises(gradward.ConfigError, match=r"needs tdx attestation.*confidential VM"):
            site.connect("w")
        assert job.members.joined == []
