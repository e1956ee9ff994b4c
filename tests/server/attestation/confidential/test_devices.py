"""A worker without the hardware is told what is missing."""

import sys

import pynvml
import pytest

from gradward._base.errors import ConfigError
from gradward._server.attestation.confidential import devices
from tests.server.attestation.confidential.hardware import install
from tests.server.attestation.confidential.makers import AMD, NVIDIA, SGX, TDX


@pytest.mark.parametrize(
    ("kind", "said"),
    [("sev-snp", "Linux 6.7.*sev-guest"), ("tdx", "Linux 6.7.*tdx-guest"), ("sgx", "gramine-sgx.*dcap")],
)
def test_an_ordinary_machine(kind, said, tmp_path, monkeypatch):
    for name in "TSM", "GRAMINE":
        monkeypatch.setattr(devices, name, tmp_path / "absent")
    with pytest.raises(ConfigError, match=f"needs {kind} attestation.*absent: No such file.*{said}"):
        devices.processor_evidence(kind, bytes(64))


def test_a_kernel_without_the_guests_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "TSM", tmp_path)
    with pytest.raises(ConfigError, match="has no driver behind it"):
        devices.processor_evidence("tdx", bytes(64))
    assert list(tmp_path.iterdir()) == []


def test_another_kind_of_hardware_is_never_used_instead(hardware):
    install(AMD.machine())
    with pytest.raises(ConfigError, match="needs tdx attestation, and this VM offers sev_guest"):
        devices.processor_evidence("tdx", bytes(64))
    install(SGX.machine(), scheme="epid")
    with pytest.raises(ConfigError, match="attestation type is epid"):
        devices.processor_evidence("sgx", bytes(64))
    install(machine := TDX.machine())
    machine.report = lambda _: b""
    with pytest.raises(ConfigError, match="quote generation service"):
        devices.processor_evidence("tdx", bytes(64))
    assert list(hardware.iterdir()) == []


@pytest.mark.usefixtures("hardware")
def test_gpus_that_cannot_attest(monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    gpu = NVIDIA.machine()
    for count, settings, said in (
        (1, {"cc": 0}, "not in confidential computing mode"),
        (1, {"devtools": 1}, "devtools mode"),
        (0, {}, "finds 0 GPUs"),
        (9, {}, "finds 9 GPUs"),
    ):
        install(None, [gpu] * count, **settings)
        with pytest.raises(ConfigError, match=said):
            devices.gpu_evidence(bytes(32))
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", no_driver)
    with pytest.raises(ConfigError, match=r"Library Not Found.*NVIDIA's driver"):
        devices.gpu_evidence(bytes(32))
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ConfigError, match=r"gradward\[nvidia\]"):
        devices.gpu_evidence(bytes(32))
