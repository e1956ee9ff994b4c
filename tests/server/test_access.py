"""Certificates, operators, attestation and decoys, on a running server."""

import json
import shutil
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

import grpc
import pytest

import gradward
from gradward import _cli
from gradward._evidence import write_report
from gradward._server.attestation.measurement import measure
from gradward._server.attestation.policy import attester_for
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.protocol import wire
from tests.ports import free_port
from tests.server.attestation.tpms import software_tpm
from tests.server.attestation.workers import project, use_packages
from tests.server.jobs import WAIT, loss_on, together, until


def refusal(site, name, **options):
    with pytest.raises(gradward.RefusedError) as caught:
        site.connect(name, **options)
    return caught.value


def step(worker):
    _, model, optimizer = worker
    loss_on(model, "w", 0).backward()
    optimizer.step()


@pytest.fixture
def admin(site, capsys):
    def run(*arguments, code=0, name="ops", role="operator"):
        options = "--server", site.address, "--credentials", str(site.credentials(name, role))
        capsys.readouterr()
        with pytest.raises(SystemExit, match=f"^{code}$"):
            _cli.main(["admin", *arguments, *options])
        return capsys.readouterr()[code != 0]

    return run


def test_four_faults_of_a_certificate_have_four_messages_with_fixes(site):
    now, day = datetime.now(UTC), timedelta(days=1)
    site.credentials("old", lifetime=day, now=now - 2 * day)
    site.credentials("early", now=now + day)
    Authority.init(site.folder / "other-ca").issue("alien", "worker", site.folder / "alien")
    with site.serving(listen="127.0.0.2:0"):
        errors = [refusal(site, "w")]
    site.address = "127.0.0.1:0"
    with site.serving():
        errors += [refusal(site, name) for name in ("old", "early", "alien")]
    assert [error.reason for error in errors] == [
        "wrong_host",
        "expired",
        "not_yet_valid",
        "server_unknown_ca",
    ]
    for error, fix in zip(errors, ("--host", "renew", "clock", "credentials from"), strict=True):
        assert fix in str(error)


def test_a_workers_certificate_cannot_serve_or_give_orders(site, admin):
    site.credentials("w")
    with (
        pytest.raises(gradward.ConfigError, match="those of a worker"),
        site.serving(tls={"credentials": "w"}),
    ):
        pass
    with site.serving() as job, site.client("w") as worker, site.client("ops", "operator") as operator:
        assert "this needs operator" in admin("status", code=2, name="w")
        for client, op in (
            (worker, "status"),
            (worker, "evict"),
            (operator, "exchange"),
            (operator, "blueprint"),
        ):
            with pytest.raises(gradward.RefusedError) as caught:
                client.ask(WAIT, op=op, name="w")
            assert caught.value.reason == "role"
        assert not job.members.evicted


def test_revocation_and_expiry_reach_a_connection_that_is_open(site):
    with site.serving(workers=1, tls={"credentials": "server", "crl": "ca/crl.pem"}):
        worker = site.connect("w")
        step(worker)
        site.authority.revoke("w")
        with pytest.raises(gradward.RefusedError, match="revoked"):
            step(worker)
        site.credentials("brief", lifetime=timedelta(seconds=2))
        with site.client("brief") as client:
            client.ask(WAIT, op="blueprint")
            until(lambda: datetime.now(UTC) > client.credentials.identity.not_after)
            object.__setattr__(client.credentials, "check", lambda: None)  # A hostile one would not check.
            with pytest.raises(gradward.RefusedError, match="expired"):
                client.ask(WAIT, op="blueprint")
        worker[0].close()


def test_certificates_renew_mid_run_and_no_step_is_lost(site):
    life = timedelta(seconds=6)
    first = [
        Credentials.load(site.credentials(*each, lifetime=life)) for each in (["server", "server"], ["w"])
    ]
    with site.serving(workers=1, steps=10**6) as job:
        worker, steps = site.connect("w"), 0
        while datetime.now(UTC) < first[1].identity.not_after:
            step(worker)
            steps += 1
            time.sleep(0.1)
        assert job.step == steps
        worker[0].close()
        site.connect("w")[0].close()  # A new handshake, which needs both renewals.
    for before in first:
        assert Credentials.load(before.folder).identity.not_after > before.identity.not_after
    assert site.records("renewed")


def test_a_barred_worker_stays_out_after_a_restart_with_a_renewed_certificate(site, admin):
    def spoil(link, model):
        model.weight.grad /= 0

    def bad():
        with pytest.raises(gradward.RefusedError):
            site.worker("bad", spoil)()

    with site.serving(workers=5, steps=100):
        together(bad, *site.workers(4, stop_at=3))
        assert "evicted by 'ops': disk" in admin("evict", "w3", "--reason", "disk")
    old = Credentials.load(site.folder / "bad")
    old.renewed(site.authority.renew(old.chain_pem))
    (site.run_dir / "checkpoints" / "step-00000003.safetensors").unlink()  # Back to before either was barred.
    site.address = "127.0.0.1:0"
    with site.serving(workers=5, steps=100) as job:
        assert job.step == 0
        assert [refusal(site, name).reason for name in ("bad", "w3")] == ["barred"] * 2
        status = json.loads(admin("status", "--json"))
        states = {worker["name"]: worker["state"] for worker in status["workers"]}
        assert states == {"bad": "named", "w3": "evicted", "w0": "away", "w1": "away", "w2": "away"}
        assert "not finite" in admin("status")
        assert "neither named nor evicted" in admin("pardon", "w0", code=2)
        admin("pardon", "bad")
    with site.serving(workers=5, steps=100):
        site.connect("bad")[0].close()
    assert "does not answer" in admin("status", code=3)


def test_a_list_of_workers_keeps_others_out_until_they_are_admitted(site, admin):
    with site.serving(workers=["a", "b", "c"]):
        assert refusal(site, "d").reason == "not_listed"
        admin("admit", "d")
        site.connect("d")[0].close()


def test_a_decoy_raises_an_alarm_and_gets_nothing(site, admin):
    with site.serving(honeypot={"decoys": ["gpu-9"]}) as job:
        admin("decoy", "gpu-10")
        for name in "gpu-9", "gpu-10":
            with site.client(name) as client:
                for op in "blueprint", "renew", "exchange":
                    with pytest.raises(gradward.RefusedError, match=r"^The server is busy"):
                        client.ask(WAIT, op=op, blueprint=job.learner.schema.digest)
        until(lambda: len(site.heard("honeypot")) == 6)
        assert not job.members.joined
        together(*site.workers(3, stop_at=1))
    alarms = site.records("honeypot")
    assert [alarm["workers"] for alarm in alarms] == [["gpu-9"]] * 3 + [["gpu-10"]] * 3
    page = write_report(site.run_dir).path.read_text()
    assert "Possibly" in page
    assert alarms[0]["data"]["address"].startswith("127.0.0.1:")


def test_the_decoy_endpoint_records_who_knocks(site):
    endpoint = "127.0.0.1", free_port()
    with (
        site.serving(honeypot={"endpoints": [f"127.0.0.1:{endpoint[1]}"]}),
        socket.create_connection(endpoint, WAIT) as knock,
    ):
        knock.sendall(b"\x1b[2J\nhello")
        (alarm,) = until(lambda: site.heard("honeypot"))
        assert alarm.data["address"] == f"127.0.0.1:{knock.getsockname()[1]}"
    assert alarm.message.isprintable()
    assert "hello" in alarm.message


@pytest.fixture
def code(tmp_path, monkeypatch):
    use_packages(monkeypatch, tmp_path / "packages").mkdir()
    found = measure(folder := project(tmp_path / "code"))
    return folder, {"code": found.code, "packages": found.packages}


def test_code_that_changes_mid_run_is_refused_and_the_job_goes_on(site, code, admin):
    folder, digests = code
    own = shutil.copytree(folder, site.folder / "own")

    def tamper(link, model):
        if link.step == 1:
            assert "attestation: self-reported" in admin("status")
            (own / "train.py").write_text("import evil\n")
            until(lambda: site.server._handler.authorizer.attestation("bad") is None)

    def bad():
        with pytest.raises(gradward.RefusedError, match=r"train\.py"):
            site.worker("bad", tamper, code=own)()

    with site.serving(
        workers=4, steps=4, attestation={"kind": "self-reported", "every": 2, **digests}
    ) as job:
        together(bad, *site.workers(3, code=folder))
        assert job.finished
        assert "self-reported" in str(job.guard.summary())
    assert [record["workers"] for record in site.records("attestation_failed")] == [["bad"]]
    assert all("self-reported" in record["message"] for record in site.records("attested"))


def test_only_a_fresh_quote_from_the_workers_own_tpm_gets_the_model(site, code):
    folder, digests = code
    with (
        software_tpm() as tpm,
        site.serving(workers=1, steps=1, attestation={"kind": "tpm", "roots": str(tpm.roots), **digests}),
        site.client("thief") as thief,
        site.client("w") as victim,
    ):
        attester = attester_for("tpm", code=folder, tpm=tpm.tcti)

        def challenge(client):
            return client.ask(WAIT, op="challenge", offer=attester.offer())[0].need("challenge", dict)

        def refused(client, **fields):
            with pytest.raises(gradward.RefusedError) as caught:
                client.ask(WAIT, **fields)
            return caught.value.reason

        evidence = attester.answer(challenge(victim), victim.credentials.identity.der)
        victim.ask(WAIT, op="attest", evidence=evidence)
        assert refused(victim, op="attest", evidence=evidence) == "attest"
        for client in victim, thief:
            challenge(client)
            assert refused(client, op="attest", evidence=evidence).startswith("attestation:")
            assert refused(client, op="exchange") == "attest"
        site.worker("w", code=folder, tpm=tpm.tcti)()
    assert site.records("attested")[-1]["data"]["method"] == "tpm"
    assert len(site.records("step")) == 1


@pytest.mark.parametrize(("role", "held_after"), [("operator", 0), ("worker", 0), ("worker", 1)])
def test_a_call_that_was_opened_before_a_revocation_does_not_keep_its_rights(site, role, held_after):
    revoked = threading.Event()
    with (
        site.serving(workers=["a", "b", "c"]) as job,
        site.client("a" if role == "worker" else "ops", role) as client,
    ):
        upload = wire.encode(
            op="exchange", blueprint=job.learner.schema.digest, run=job.run, step=0, bytes=36
        )
        frames = [upload, bytes(36)] if role == "worker" else [wire.encode(op="evict", name="b")]

        def held():
            yield from frames[:held_after]
            revoked.wait(WAIT)
            yield from frames[held_after:]

        call = client._method(WAIT)(held(), timeout=WAIT)
        until(
            lambda: (
                job.inbox.uploads
                if held_after
                else site.server._handler.authorizer.operators or role == "worker"
            )
        )
        site.authority.revoke(client.credentials.identity.name)
        revoked.set()
        with pytest.raises(grpc.RpcError, match="revoked"):
            list(call)
        assert not job.inbox.whole
        assert not job.members.evicted
