"""Asks a worker's hardware for evidence: through Linux's configfs-tsm, Gramine's files, or NVML.

Each function raises `ConfigError` to say what the machine lacks. None ever tries another kind.
"""

import contextlib
import secrets
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, explaining_os_errors
from gradward._base.text import printable
from gradward._server.attestation.confidential.binding import MOST_GPUS
from gradward._server.attestation.confidential.encodings import der_blocks
from gradward._server.attestation.messages import SEV_SNP, SGX, TDX

TSM = Path("/sys/kernel/config/tsm/report")
GRAMINE = Path("/dev/attestation")
_PROVIDERS = {SEV_SNP: "sev_guest", TDX: "tdx_guest"}
_DRIVERS = {SEV_SNP: "sev-guest", TDX: "tdx-guest"}
_NEEDS_GPUS = "This job needs GPU attestation"
_NO_ANSWER = {
    SEV_SNP: "The host may be limiting requests, or the guest's kernel log says why.",
    TDX: "The host must run Intel's quote generation service.",
}


def processor_evidence(kind: str, report_data: bytes) -> bytes:
    """A report or a quote over 64 bytes. An SEV-SNP report is followed by any certificates from the host."""
    return _gramine_quote(report_data) if kind == SGX else _tsm_report(kind, report_data)


def _tsm_report(kind: str, report_data: bytes) -> bytes:
    needs = f"This job needs {kind} attestation"
    fix = (
        f"Run the worker in such a confidential VM, with Linux 6.7 or later, configfs mounted and the module "
        f"{_DRIVERS[kind]} loaded. It needs root's rights to that folder, in a container too."
    )
    entry = TSM / f"gradward-{secrets.token_hex(8)}"  # A new one, so that no other request mixes in.
    with explaining_os_errors(f"{needs}, and cannot use {TSM}", fix):
        entry.mkdir()
    try:
        with explaining_os_errors(f"{needs}, and {TSM} has no driver behind it", fix):
            provider = _line(entry / "provider")
        if provider != _PROVIDERS[kind]:
            raise ConfigError(
                f"{needs}, and this VM offers {provider}. Move the worker, or change attestation.kind."
            )
        with explaining_os_errors(f"{needs}, and the processor gave no report", _NO_ANSWER[kind]):
            if kind == SEV_SNP and (floor := _line(entry / "privlevel_floor")) != "0":
                (entry / "privlevel").write_bytes(floor.encode())  # Under an SVSM, which has level 0.
            (entry / "inblob").write_bytes(report_data)
            if not (report := (entry / "outblob").read_bytes()):
                raise ConfigError(f"{needs}, and the processor's report is empty. {_NO_ANSWER[kind]}")
            return report + (entry / "auxblob").read_bytes() if kind == SEV_SNP else report
    finally:
        with contextlib.suppress(OSError):
            entry.rmdir()


def _gramine_quote(report_data: bytes) -> bytes:
    needs, setting = "This job needs sgx attestation", 'sgx.remote_attestation = "dcap"'
    fix = f"Run the worker under gramine-sgx, with {setting} in its manifest."
    with explaining_os_errors(f"{needs}, and cannot read {GRAMINE}", fix):
        scheme = _line(GRAMINE / "attestation_type")
    if scheme != "dcap":
        raise ConfigError(f"{needs}, and Gramine's attestation type is {scheme}. {fix}")
    with explaining_os_errors(
        f"{needs}, and Gramine gave no quote", "The host must run Intel's AESM service."
    ):
        (GRAMINE / "user_report_data").write_bytes(report_data)
        return (GRAMINE / "quote").read_bytes()


def _line(path: Path) -> str:
    return printable(path.read_bytes().decode(errors="replace").strip("\0\n "))[:40]


def gpu_evidence(nonce: bytes) -> list[tuple[bytes, list[bytes]]]:
    """The report and the certificate chain of every GPU that the VM has."""
    try:
        import pynvml
    except ImportError:
        raise ConfigError(f"{_NEEDS_GPUS}, which needs an extra: pip install 'gradward[nvidia]'") from None
    try:
        pynvml.nvmlInit()
        try:
            return [_one_gpu(pynvml, index, nonce) for index in range(_protected_gpus(pynvml))]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise ConfigError(
            f"{_NEEDS_GPUS}, and NVML failed: {error}. The worker needs an H100 or later in confidential "
            "computing mode, and NVIDIA's driver."
        ) from None


def _protected_gpus(pynvml: Any) -> int:
    state, count = pynvml.nvmlSystemGetConfComputeState(), pynvml.nvmlDeviceGetCount()
    if state.ccFeature != pynvml.NVML_CC_SYSTEM_FEATURE_ENABLED or state.devToolsMode:
        mode = "in devtools mode" if state.devToolsMode else "not in confidential computing mode"
        raise ConfigError(f"{_NEEDS_GPUS}, and the GPUs are {mode}. On the host, set their CC mode to on.")
    if not 0 < count <= MOST_GPUS:
        raise ConfigError(f"{_NEEDS_GPUS}, and NVML finds {count} GPUs. Give the VM 1 to {MOST_GPUS}.")
    return int(count)


def _one_gpu(pynvml: Any, index: int, nonce: bytes) -> tuple[bytes, list[bytes]]:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    report = pynvml.nvmlDeviceGetConfComputeGpuAttestationReport(device, nonce)
    chain = pynvml.nvmlDeviceGetConfComputeGpuCertificate(device)
    try:
        certificates = der_blocks(bytes(chain.attestationCertChain)[: chain.attestationCertChainSize])
    except ValueError:
        raise ConfigError(f"{_NEEDS_GPUS}, and GPU {index} gave damaged certificates. Reset it.") from None
    return bytes(report.attestationReport)[: report.attestationReportSize], certificates
