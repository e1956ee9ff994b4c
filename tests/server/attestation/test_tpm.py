"""The whole exchange, with swtpm and tpm2-tools."""

import contextlib
import json
import site
import socket
import subprocess
import sys
import types

import pytest

from gradward._base.errors import ConfigError, RefusedError
from gradward._server.attestation.measurement import measure
from gradward._server.attestation.messages import Attested
from gradward._server.attestation.policy import attester_for
from gradward._server.attestation.tpm import chip, tools
from gradward._server.identity.identity import key_id
from tests.server.attestation.tpms import Maker, software_tpm
from tests.server.attestation.workers import attest, certificate, policy_for, project, write

ANN, BOB = certificate("ann"), certificate("bob")
ZERO = "00" * 32
WORKER = """
import json, site, sys
from gradward._server.attestation.policy import attester_for

site.getsitepackages, site.ENABLE_USER_SITE = lambda: sys.argv[2:], False
attester = attester_for("tpm")
print(json.dumps(attester.offer()), flush=True)
print(json.dumps(attester.answer(json.loads(input()), bytes.fromhex(sys.argv[1]))))
assert not {"torch", "grpc"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def tpm():
    with software_tpm() as found:
        yield found


@pytest.fixture(scope="module")
def other(tpm):
    """From the same maker. It keeps no EK, and holds the certificate of its own issuer."""
    with software_tpm(tpm.maker, persistent=False, issuers=[Maker("Batch 7", tpm.maker)]) as found:
        yield found


@pytest.fixture(scope="module")
def ann(tpm, tmp_path_factory, _small_environment):
    """A worker, and an exchange of hers that passes."""
    code = project(tmp_path_factory.mktemp("ann"))
    policy, attester = policy_for(code, tpm, pcrs={"0": ZERO}), attester_for("tpm", code=code, tpm=tpm.tcti)
    challenge = policy.verifier.challenge("ann", ANN, attester.offer())
    evidence = attester.answer(challenge.message, ANN)
    return types.SimpleNamespace(
        code=code,
        policy=policy,
        verifier=policy.verifier,
        attester=attester,
        challenge=challenge,
        evidence=evidence,
    )


@contextlib.contextmanager
def refused(reason, said=None):
    with pytest.raises(RefusedError, match=said) as refusal:
        yield
    assert refusal.value.reason == reason


def test_a_good_worker_passes_and_its_machine_is_named(ann, tpm):
    found = measure(ann.code)
    attested = ann.verifier.verify(ann.challenge, ANN, json.loads(json.dumps(ann.evidence)))
    assert attested == Attested("tpm", f"{found.code}:{found.packages}", key_id(tpm.key), hardware=True)
    assert ann.evidence["secret"] not in json.dumps(ann.challenge.message)
    assert repr(ann.challenge.private["secret"]) not in repr(ann.challenge)


def test_a_replayed_quote_is_refused_even_inside_fresh_evidence(ann):
    challenge = ann.verifier.challenge("ann", ANN, ann.attester.offer())
    with refused("replayed"):
        ann.verifier.verify(challenge, ANN, ann.evidence)
    with refused("replayed", "says otherwise"):
        fresh = {"nonce": challenge.nonce.hex(), "secret": challenge.private["secret"].hex()}
        ann.verifier.verify(challenge, ANN, ann.evidence | fresh)


def test_a_quote_relayed_live_from_another_worker_is_refused(ann):
    challenge = ann.verifier.challenge("bob", BOB, ann.attester.offer())
    evidence = ann.attester.answer(challenge.message, ANN)
    with refused("wrong-worker"):
        ann.verifier.verify(challenge, BOB, evidence)
    with refused("replayed", "another worker"):
        ann.verifier.verify(challenge, BOB, evidence | {"holder": challenge.holder.hex()})


def test_a_name_can_be_pinned_to_machines(ann, tpm, other):
    machines = {"ann": key_id(tpm.key), "bob": [ZERO, key_id(other.key)]}
    policy = policy_for(ann.code, tpm, machines=machines)
    attested = attest(policy, attester_for("tpm", code=ann.code, tpm=other.tcti), BOB, "bob")
    assert attested.machine == key_id(other.key)
    for name in ("bob", "unlisted"):
        with refused("wrong-machine", f"{name} on the machine {key_id(tpm.key)}"):
            policy.verifier.challenge(name, BOB, ann.attester.offer())


def test_one_tpm_cannot_pass_under_the_certificate_of_another(ann, other):
    offer = ann.attester.offer() | {"chain": [other.maker.endorse(other.key).hex()]}
    challenge = ann.verifier.challenge("ann", ANN, offer)
    with pytest.raises(ConfigError, match="tpm2_activatecredential failed"):
        ann.attester.answer(challenge.message, ANN)
    with refused("wrong-tpm"):
        ann.verifier.verify(challenge, ANN, ann.evidence | {"nonce": challenge.nonce.hex()})


@pytest.mark.parametrize(
    ("bit", "name"),
    [
        (1, "fixedTPM"),
        (4, "fixedParent"),
        (5, "sensitiveDataOrigin"),
        (16, "restricted"),
        (17, "decrypt"),
        (18, "sign"),
    ],
)
def test_a_key_that_could_forge_quotes_is_refused(ann, bit, name):
    key = ann.attester.offer()["key"]
    changed = f"{key[:8]}{int(key[8:16], 16) ^ 1 << bit:08x}{key[16:]}"
    with refused("unsafe-key", rf"wrong {name}\."):
        ann.verifier.challenge("ann", ANN, ann.attester.offer() | {"key": changed})


def test_changed_code_is_refused_and_cannot_be_reported_as_the_old(ann, tpm, code):
    attester = attester_for("tpm", code=code, tpm=tpm.tcti)
    attest(ann.policy, attester, ANN)
    write(code, {"nets/__init__.py": "WIDTH = 9\n"})
    challenge = ann.verifier.challenge("ann", ANN, attester.offer())
    evidence = attester.answer(challenge.message, ANN)
    with refused("code-changed", r"^The measurement .* attestation\.code.*nets/__init__\.py"):
        ann.verifier.verify(challenge, ANN, evidence)
    with refused("bad-quote", "PCR 23"):
        ann.verifier.verify(challenge, ANN, evidence | {"code": ann.evidence["code"]})


def test_another_boot_is_refused_by_pcr_and_cannot_be_hidden(ann, tpm):
    verifier = policy_for(ann.code, tpm, pcrs={"7": ZERO, "1": ZERO}).verifier
    tpm.tools.run("pcrextend", f"7:sha256={ZERO}")
    challenge = verifier.challenge("ann", ANN, ann.attester.offer())
    evidence = ann.attester.answer(challenge.message, ANN)
    with refused(
        "boot-changed", rf"differently\. PCR 7, {evidence['pcrs'][1]}, is not in attestation\.pcrs\.7"
    ):
        verifier.verify(challenge, ANN, evidence)
    with refused("bad-quote"):
        verifier.verify(challenge, ANN, evidence | {"pcrs": [ZERO, ZERO]})
    with refused("bad-quote"):  # PCR 8 holds the value that is wanted of PCR 7.
        verifier.verify(challenge, ANN, ann.attester.answer(challenge.message | {"pcrs": [1, 8]}, ANN))


def test_a_tpm_policy_never_takes_a_workers_word(ann):
    word = attester_for("self-reported", code=ann.code)
    with refused("wrong-kind", "needs tpm attestation, and was sent self-reported"):
        ann.verifier.challenge("ann", ANN, word.offer())
    with refused("wrong-kind"):
        ann.verifier.verify(ann.challenge, ANN, word.answer(ann.challenge.message | word.offer(), ANN))


def test_processes_with_different_code_share_one_tpm_at_once(tpm, tmp_path):
    folders = [write(tmp_path / name, {"train.py": f"# {name}{WORKER}"}) for name in ("a", "b")]
    verifier = policy_for(folders[0], tpm, code=[measure(each).code for each in folders]).verifier
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPM2TOOLS_TCTI", tpm.tcti)
        workers = []
        for folder in folders:
            command = [sys.executable, folder / "train.py", ANN.hex(), *site.getsitepackages()]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True)))
            stack.callback(workers[-1].kill)
        challenges = [verifier.challenge("ann", ANN, json.loads(each.stdout.readline())) for each in workers]
        for worker, challenge in zip(workers, challenges, strict=True):
            print(json.dumps(challenge.message), file=worker.stdin, flush=True)
        for worker, challenge, folder in zip(workers, challenges, folders, strict=True):
            attested = verifier.verify(challenge, ANN, json.loads(worker.communicate(timeout=60)[0]))
            assert attested.measurement.startswith(measure(folder).code)
            assert worker.returncode == 0


def test_it_recovers_from_a_killed_worker_and_from_one_that_does_not_share_the_lock(ann, tpm, monkeypatch):
    challenge = ann.verifier.challenge("ann", ANN, ann.attester.offer())
    for _ in range(3):
        tpm.tools.run("createprimary", "-Gecc")
    interruptions, run = [f"23:sha256={ZERO}"], tools.Tools.run

    def interrupted(self, tool, *arguments):
        if tool == "quote" and interruptions:
            run(self, "pcrextend", interruptions.pop())
        return run(self, tool, *arguments)

    monkeypatch.setattr(tools.Tools, "run", interrupted)
    assert ann.verifier.verify(challenge, ANN, ann.attester.answer(challenge.message, ANN)).hardware
    assert not interruptions


def test_faults_of_the_machine_name_their_fix(code, tpm, other, tmp_path, monkeypatch):
    def fails(tcti, said):
        with pytest.raises(ConfigError, match=said):
            attester_for("tpm", code=code, tpm=tcti).offer()

    monkeypatch.setattr(tools, "lock_of", lambda _: tmp_path / "lock")
    fails(str(tmp_path / "tpmrm0"), "Cannot reach a TPM at device:.*group tss")
    with pytest.raises(ConfigError, match="not the one in its certificate"):
        chip.make_keys(other.tools, tpm.key)
    with monkeypatch.context() as patch:
        patch.setattr(chip, "_EK_CERTIFICATE", 0x01C00003)
        fails(tpm.tcti, "no readable RSA EK certificate")
    monkeypatch.setattr(tools, "LOCK_SECONDS", 0.05)
    with tools.locked_tools(tpm.tcti):
        fails(tpm.tcti, "not free in 0.05 seconds")
    monkeypatch.setattr(tools, "TOOL_SECONDS", 0.2)
    with socket.socket(socket.AF_UNIX) as data, socket.socket(socket.AF_UNIX) as control:
        for silent, name in ((data, "silent"), (control, "silent.ctrl")):
            silent.bind(str(tpm.tools.folder / name))
            silent.listen()
        fails(f"swtpm:path={tpm.tools.folder}/silent", "did not answer tpm2_getcap")
    monkeypatch.setenv("PATH", str(tmp_path))
    fails(tpm.tcti, "apt install tpm2-tools")
