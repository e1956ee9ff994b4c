"""The worker's interfaces to its hardware, in front of a test's machine: configfs-tsm, Gramine and NVML.

Each thread has a machine of its own. The files are real, and pynvml runs down to its calls of the C library.
"""

import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pynvml

from gradward._server.attestation.confidential import devices
from gradward._server.attestation.messages import Channel
from gradward._server.attestation.policy import attester_for
from tests.server.attestation.workers import certificate

ANN = certificate("ann")
_HERE = threading.local()


def install(machine, gpus=(), **settings):
    """For the calling thread."""
    _HERE.now = SimpleNamespace(machine=machine, gpus=gpus, floor=0, cc=1, devtools=0, scheme="dcap")
    vars(_HERE.now).update(settings)


def on(machine, function, gpus=(), **settings):
    def run():
        install(machine, gpus, **settings)
        return function()

    return run


def answered(policy, machine, gpus=(), code=None, **settings):
    """A challenge, and the machine's evidence for it."""
    install(machine, gpus, **settings)
    attester = attester_for(policy.kind, code=code, channel=Channel)
    challenge = policy.verifier.challenge("ann", ANN, attester.offer())
    return challenge, attester.answer(challenge.message, ANN)


def attest(policy, machine, gpus=(), **settings):
    challenge, evidence = answered(policy, machine, gpus, **settings)
    return policy.verifier.verify(challenge, ANN, evidence)


class Device(type(Path())):
    """Acts on a new folder or on a write, as the kernel or Gramine does."""

    def mkdir(self):
        Path(self).mkdir()
        provider = {"sev-snp": "sev_guest", "tdx": "tdx_guest"}[_HERE.now.machine.kind]
        Path(self, "provider").write_text(f"{provider}\n")
        if provider == "sev_guest":
            Path(self, "privlevel_floor").write_text(f"{_HERE.now.floor}\n")
            Path(self, "privlevel").write_text("0")

    def rmdir(self):
        shutil.rmtree(Path(self))

    def write_bytes(self, data):
        if self.name == "user_report_data":
            _HERE.now.report_data = data
        else:
            Path(self).write_bytes(data)

    def read_bytes(self):
        now = _HERE.now
        if self.name == "attestation_type":
            return now.scheme.encode()
        if self.name == "quote":
            return now.machine.report(now.report_data)
        if self.name == "auxblob":
            return now.machine.table()
        if self.name != "outblob":
            return Path(self).read_bytes()
        data = Path(self.parent, "inblob").read_bytes()
        if now.machine.kind == "tdx":
            return now.machine.report(data)
        if (level := int(Path(self.parent, "privlevel").read_text())) < now.floor:
            raise OSError(22, "Invalid argument")
        return now.machine.report(data, level)


def _nvml_function(name):
    def call(*arguments):
        now, out = _HERE.now, arguments and getattr(arguments[-1], "_obj", None)
        if name == "nvmlSystemGetConfComputeState":
            out.ccFeature, out.devToolsMode = now.cc, now.devtools
        elif name.startswith("nvmlDeviceGetCount"):
            out.value = len(now.gpus)
        elif name.startswith("nvmlDeviceGetHandleByIndex"):
            now.gpu = now.gpus[arguments[0].value]
        elif name == "nvmlDeviceGetConfComputeGpuAttestationReport":
            report = now.gpu.report(bytes(out.nonce))
            out.attestationReportSize, out.attestationReport[: len(report)] = len(report), report
        elif name == "nvmlDeviceGetConfComputeGpuCertificate":
            chain = now.gpu.chain
            out.attestationCertChainSize, out.attestationCertChain[: len(chain)] = len(chain), chain
        elif not name.startswith(("nvmlInit", "nvmlShutdown")):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        return pynvml.NVML_SUCCESS

    return call


def simulate(patch, folder):
    folder.mkdir()
    patch.setattr(devices, "TSM", Device(folder))
    patch.setattr(devices, "GRAMINE", Device(folder))
    patch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    patch.setattr(pynvml, "_nvmlGetFunctionPointer", _nvml_function)
    return folder
