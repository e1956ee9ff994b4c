"""Software TPMs, each with an EK certificate from a maker that exists only for the test."""

import contextlib
import datetime
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gradward._server.attestation.tpm.tools import Tools, lock_of
from tests.tools import need

DER, PEM = serialization.Encoding.DER, serialization.Encoding.PEM
START, END = (datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2020, 2090))
EK_PURPOSE = x509.ExtendedKeyUsage([x509.ObjectIdentifier("2.23.133.8.1")])
TPM_NAME = x509.SubjectAlternativeName(
    [
        x509.DirectoryName(
            x509.Name([x509.NameAttribute(x509.ObjectIdentifier("2.23.133.2.1"), "id:00001014")])
        )
    ]
)
ENCIPHERS = x509.KeyUsage(False, False, True, *[False] * 6)


def named(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


class Maker:
    """A certificate authority: a root, or one below `parent`."""

    def __init__(self, name="Test TPM maker", parent=None, *, key=None, ca=True, depth=None, end=END):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.name = named(name) if isinstance(name, str) else name
        constraints = [x509.BasicConstraints(ca, depth)]
        self.certificate = (parent or self).issue(self.key.public_key(), self.name, constraints, end)

    def issue(self, key, subject, extensions, end=END):
        builder = x509.CertificateBuilder(self.name, subject, key, x509.random_serial_number(), START, end)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=True)
        return builder.sign(self.key, hashes.SHA256())

    def endorse(self, key, extensions=(TPM_NAME, EK_PURPOSE, ENCIPHERS), end=END):
        """As real makers do it: no subject, and a critical alternative name."""
        return self.issue(key, x509.Name([]), extensions, end).public_bytes(DER)


@dataclass
class Tpm:
    tcti: str
    roots: Path
    maker: Maker
    tools: Tools
    key: rsa.RSAPublicKey = None

    def store(self, index, data):
        self.tools.write("data", data)
        self.tools.run(
            "nvdefine",
            index,
            "-Cp",
            f"-s{len(data)}",
            "-appwrite|ppread|ownerread|authread|no_da|platformcreate",
        )
        self.tools.run("nvwrite", index, "-Cp", "-idata")


@contextlib.contextmanager
def software_tpm(maker=None, *, persistent=True, issuers=()):
    """A running swtpm on a Unix socket. Give several the same `maker`, and one root serves them all.

    `issuers` are makers between that root and the EK, which the TPM itself then holds.
    """
    need("swtpm", "tpm2-tools")
    maker = maker or Maker()
    with tempfile.TemporaryDirectory(prefix="swtpm-", dir="/tmp") as name, _running(Path(name)) as tcti:
        folder = Path(name)
        tpm = Tpm(tcti, folder / "roots.pem", maker, Tools(tcti, folder))
        tpm.roots.write_bytes(maker.certificate.public_bytes(PEM))
        tpm.tools.run("createek", "-Grsa", "-c", "0x81010001" if persistent else "ek", "-upublic")
        tpm.tools.flush("transient-object")
        tpm.key = rsa.RSAPublicNumbers(65537, int.from_bytes(tpm.tools.read("public")[-256:])).public_key()
        tpm.store("0x1c00002", [maker, *issuers][-1].endorse(tpm.key).ljust(1100, b"\xff"))
        if issuers:
            tpm.store("0x1c00100", b"".join(each.certificate.public_bytes(DER) for each in issuers))
        yield tpm


@contextlib.contextmanager
def _running(folder):
    path = folder / "socket"
    tcti = f"swtpm:path={path}"
    command = [
        "swtpm",
        "socket",
        "--tpm2",
        "--tpmstate",
        f"dir={folder}",
        "--flags",
        "not-need-init,startup-clear",
    ]
    command += ["--server", f"type=unixio,path={path}", "--ctrl", f"type=unixio,path={path}.ctrl"]
    command += ["--log", f"file={folder}/log"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 30
            while not (_listens(path) and _listens(f"{path}.ctrl")):
                assert process.poll() is None, "swtpm ended"
                assert time.monotonic() < deadline, "swtpm did not start"
                time.sleep(0.005)
            yield tcti
        finally:
            process.kill()
            lock_of(tcti).unlink(missing_ok=True)


def _listens(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
