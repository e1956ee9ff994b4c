"""What a worker has: a certificate, some code and some packages."""

import base64
import hashlib
import site

from cryptography.hazmat.primitives.asymmetric import ec

from gradward._server.attestation.measurement import measure
from gradward._server.attestation.policy import Policy
from tests.server.attestation.tpms import DER, Maker, named


def certificate(name, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    return Maker("Job").issue(key.public_key(), named(name), []).public_bytes(DER)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def project(folder):
    return write(folder, {"train.py": "import nets\n", "nets/__init__.py": "WIDTH = 8\n"})


def install(folder, name, version, files):
    """As pip does: the files, then their record."""
    write(folder, files)
    record = ""
    for path, text in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        record += f"{path},sha256={digest},{len(text)}\n"
    return write(folder, {f"{name}-{version}.dist-info/RECORD": record})


def use_packages(patch, folder):
    """A small environment in place of the real one, which takes a while to measure."""
    patch.setattr(site, "getsitepackages", lambda: [str(folder)])
    patch.setattr(site, "ENABLE_USER_SITE", False)
    patch.delenv("PYTHONPATH", raising=False)
    return folder


def policy_for(code, tpm=None, /, **keys):
    found = measure(code)
    table = {"kind": "self-reported", "code": found.code, "packages": found.packages}
    return Policy.from_table(table | ({"kind": "tpm", "roots": str(tpm.roots)} if tpm else {}) | keys, code)


def attest(policy, attester, certificate, name="ann"):
    challenge = policy.verifier.challenge(name, certificate, attester.offer())
    return policy.verifier.verify(challenge, certificate, attester.answer(challenge.message, certificate))
