"""A second process with a worker's key, and a server whose certificate is revoked."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from cryptography import x509

import gradward
from gradward._server.attestation.policy import attester_for
from gradward._server.coordination import authorizer
from gradward._server.identity import trust
from gradward._server.identity.credentials import Credentials
from gradward._server.protocol import wire
from tests.server import test_access
from tests.server.attestation.tpms import software_tpm
from tests.server.jobs import WAIT, until
from tests.server.test_access import refusal, step

admin, code = test_access.admin, test_access.code


def reason(client, **fields):
    with pytest.raises(gradward.RefusedError) as caught:
        client.ask(WAIT, **fields)
    return caught.value.reason


@contextlib.contextmanager
def attested_job(site, code, **policy):
    folder, digests = code
    policy = {"kind": "self-reported", **digests, **policy}
    with site.serving(workers=1, steps=10**6, attestation=policy) as job:
        yield job, folder


@contextlib.contextmanager
def working(worker):
    over = threading.Event()

    def train():
        while not over.wait(0.05):
            step(worker)

    with worker[0], ThreadPoolExecutor(1) as pool:
        running = pool.submit(train)
        try:
            yield
        finally:
            over.set()
        running.result(WAIT)


def test_a_key_alone_gets_no_model_casts_no_vote_and_cannot_disturb_the_worker(site, code):
    with attested_job(site, code) as (job, folder), site.client("w") as thief:
        worker = site.connect("w", code=folder)
        fields = {"op": "exchange", "blueprint": job.learner.schema.digest, "run": job.run, "step": 0}
        for asked in fields, fields | {"bytes": 36}, {"op": "blueprint"}, {"op": "renew"}, {"op": "card"}:
            assert reason(thief, **asked) == "attest"
        assert not job.inbox.uploads
        step(worker)
        (alarm,) = until(lambda: site.heard("shared_certificate"))
        assert alarm.workers == ("w",)

        thief.ask(WAIT, op="leave")
        thief.ask(WAIT, op="challenge", offer=attester_for("self-reported", code=folder).offer())
        assert reason(thief, op="attest", evidence={}).startswith("attestation:")
        assert job.attendance.active == {"w"}
        until(lambda: reason(thief, op="blueprint") == "busy")  # It has used up its own calls only.
        assert worker[0]._session._client.ask(WAIT, op="blueprint")[1]
        step(worker)
        assert job.step == 2
        worker[0].close()
    assert [len(site.records(kind)) for kind in ("attested", "departed")] == [1, 1]


def test_a_call_without_a_session_is_refused_on_the_record(site, code):
    with (
        attested_job(site, code) as (_, folder),
        site.connect("w", code=folder)[0],
        site.client("w") as thief,
    ):
        with pytest.raises(grpc.RpcError, match="belongs to no session"):
            list(thief._method(WAIT)(iter([wire.encode(op="blueprint")]), timeout=WAIT))
        until(lambda: site.heard("turned_away"))


def test_a_thief_with_the_right_code_is_refused_while_the_worker_keeps_attesting(site, code):
    with attested_job(site, code, every=1) as (job, folder):
        worker = site.connect("w", code=folder)
        stolen = shutil.copytree(site.folder / "w", site.folder / "stolen")
        with working(worker):
            assert refusal(site, "w", credentials=stolen, code=folder).reason == "shared_certificate"
            at = job.step
            until(lambda: job.step > at)
    assert site.records("shared_certificate")[0]["workers"] == ["w"]


def test_a_thief_on_another_machine_is_refused_though_its_tpm_is_genuine(site, code):
    with software_tpm() as own, software_tpm() as other:
        policy = {"kind": "tpm", "roots": [str(own.roots), str(other.roots)]}
        with (
            attested_job(site, code, **policy) as (_, folder),
            working(site.connect("w", code=folder, tpm=own.tcti)),
        ):
            assert refusal(site, "w", code=folder, tpm=other.tcti).reason == "shared_certificate"


def test_a_restart_takes_over_from_a_silent_process_and_is_refused_if_that_one_was_alive(
    site, code, monkeypatch
):
    with attested_job(site, code) as (job, folder):
        site.connect("w", code=folder)[0].close()
        first = site.connect("w", code=folder)  # At once, after a farewell.
        with pytest.raises(gradward.WorkerLostError, match="Another process has attested"):
            site.connect("w", code=folder, timeout=3)
        monkeypatch.setattr(authorizer, "TAKEOVER_SECONDS", 0.1)
        second = site.connect("w", code=folder)
        step(second)
        assert not site.heard("shared_certificate")
        step(first)
        with pytest.raises(gradward.RefusedError, match="still at work"):
            step(second)
        second[0].close()
        assert job.attendance.active == {"w"}
        first[0].close()
    assert site.records("shared_certificate")


def test_newcomers_cannot_push_out_the_process_that_holds_a_name():
    sessions = authorizer.AttestedSessions(lambda: 0.0, 60)
    sessions.join("w", real := sessions.open("w", "real", ""))
    for at in range(100):
        assert sessions.wait_left("w", sessions.open("w", str(at), ""))
    assert sessions.holder("w") is real
    assert len(sessions.join("w", real)) == 8


@pytest.mark.parametrize(("step_seconds", "wait"), [(1, 20), (45, 90), (500, 600)])
def test_a_process_with_slow_steps_is_not_taken_for_dead(step_seconds, wait):
    now = 0
    sessions = authorizer.AttestedSessions(lambda: now, 600)
    for _ in range(3):
        now += step_seconds
        sessions.join("w", sessions.open("w", "real", ""))
    assert sessions.wait_left("w", newcomer := sessions.open("w", "new", "")) == wait
    now += wait
    assert not sessions.wait_left("w", newcomer)


def hand_out_list(site, *names):
    for name in names:
        shutil.copy(site.authority.crl_path, site.folder / name / "crl.pem")


def test_a_revoked_server_gets_nothing_from_a_worker_or_an_operator(site, admin):
    site.credentials("ops", "operator")
    with site.serving(workers=1) as job:
        worker = site.connect("w")
        step(worker)
        site.authority.revoke("server")
        hand_out_list(site, "w", "ops")
        with pytest.raises(gradward.RefusedError, match="has been revoked"):
            step(worker)  # On a connection that is open.
        worker[0].close()
        assert refusal(site, "w").reason == refusal(site, "new").reason == "server_revoked"
        for order in ["status"], ["evict", "w"]:
            assert "has been revoked" in admin(*order, code=3)
        assert (job.step, job.members.joined, job.members.evicted) == (1, ["w"], {})
        assert "revoked" in until(lambda: site.heard("certificate_due"))[0].message


def test_a_worker_follows_its_server_through_a_renewal_and_a_new_key(site):
    site.credentials("gone")
    site.authority.revoke("gone")
    with site.serving(workers=1):
        worker = site.connect("w")
        step(worker)
    old = Credentials.load(site.folder / "server")
    old.renewed(site.authority.renew(old.chain_pem))
    with site.serving(workers=1):
        step(worker)
    site.authority.revoke("server")
    shutil.rmtree(site.folder / "server")
    hand_out_list(site, "w")
    with site.serving(workers=1) as job, worker[0]:
        step(worker)
        step(worker)
        assert job.members.joined == ["w"]


def test_a_revoked_server_cannot_pass_the_check_on_to_the_real_one(site, monkeypatch):
    real = site.authority.issue("real", "server", site.folder / "real")
    with site.serving(workers=1) as job:
        site.authority.revoke("server")
        chain = x509.load_pem_x509_certificates(real.chain_pem + real.ca_pem)
        monkeypatch.setattr(trust, "verified_chain", lambda *_: chain)
        with pytest.raises(gradward.WorkerLostError, match=r"(?i)certificate"):
            site.connect("w", timeout=2)
        assert not job.members.joined


def test_a_damaged_list_is_an_error_at_the_start_and_later_the_last_good_one_holds(site, caplog):
    with site.serving(workers=1):
        site.authority.revoke("server")
        with site.client("w") as client:
            (site.folder / "w" / "crl.pem").write_text("<html>")
            assert reason(client, op="blueprint") == "server_revoked"
        assert "last good list stays in force" in caplog.text
        with pytest.raises(gradward.ConfigError, match="holds no revocation list"):
            site.connect("w")


def test_a_server_with_the_ca_undoes_an_old_list_that_was_put_back(site):
    site.credentials("w")
    old = site.authority.crl_path.read_bytes()
    site.authority.revoke("w")
    site.authority.crl_path.write_bytes(old)
    with site.serving(workers=1):
        assert refusal(site, "w").reason == "revoked"
