"""Reads the `[attestation]` table of job.toml for a confidential VM or an enclave."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import matches, printable
from gradward._server.attestation.confidential import intel, sev_snp
from gradward._server.attestation.confidential.binding import MOST_GPUS
from gradward._server.attestation.confidential.rules import Rules
from gradward._server.attestation.confidential.trust_files import TrustFiles
from gradward._server.attestation.confidential.verifier import ConfidentialVerifier, GpuVerifier
from gradward._server.attestation.measurement import PARTS
from gradward._server.attestation.messages import NVIDIA, SEV_SNP, SGX, TDX
from gradward._server.attestation.values import (
    allow_list,
    as_table,
    digests,
    machines,
    misplaced,
    one_or_more,
    only_keys,
    paths,
)

KEYS: dict[str, tuple[str, ...]] = {
    SEV_SNP: ("trust", "measurement", "machines", "registers", "gpu", "min_tcb", "vmpl"),
    TDX: ("trust", "measurement", "machines", "registers", "gpu", "tcb_status"),
    SGX: ("trust", "measurement", "machines", "tcb_status"),
}
# The keys that a user may have typed below a later table's heading.
_ABOVE = ("kind", "every", *PARTS, "trust", "measurement", "vmpl", "tcb_status")
_GPU_KEYS = ("trust", "measurement", "count", "min_driver", "min_vbios")
_VERSIONS = {
    "driver": (r"\d{1,6}(\.\d{1,6}){0,4}", "550.90.07"),
    "vbios": (r"[0-9a-f]{2}(\.[0-9a-f]{2}){4}", "96.00.9f.00.01"),
}
_REGISTERS = {SEV_SNP: sev_snp.REGISTERS, TDX: intel.REGISTERS, SGX: {}}
_INSPECT = "`gradward attest inspect` prints it, from a good worker's evidence."
_SHA_384, _SHA_256 = 48, 32


def read_verifier(kind: str, table: Mapping[str, Any], base: Path) -> ConfidentialVerifier:
    """`table` has no keys of another kind. Its paths are relative to `base`."""
    sizes = _REGISTERS[kind]
    pinned = only_keys(table.get("registers", {}), "attestation.registers", sizes, _ABOVE)
    listed = machines(table.get("machines"), _ABOVE, _INSPECT)
    min_tcb = _min_tcb(table["min_tcb"]) if "min_tcb" in table else {}
    gpu = _gpu(table["gpu"], base) if "gpu" in table else None
    rules = Rules(
        "attestation",
        digests(table.get("measurement"), "measurement", _INSPECT, _SHA_256 if kind == SGX else _SHA_384),
        {name: digests(each, f"registers.{name}", _INSPECT, sizes[name]) for name, each in pinned.items()},
        _whole(table.get("vmpl", 0), "vmpl", range(4)),
        min_tcb,
        frozenset() if kind == SEV_SNP else _statuses(table.get("tcb_status", intel.UP_TO_DATE)),
    )
    allowed = allow_list(table) if table.keys() & PARTS else None
    return ConfidentialVerifier(kind, _trust(table, "trust", kind, base), rules, listed, allowed, gpu)


def _trust(table: Mapping[str, Any], key: str, kind: str, base: Path) -> TrustFiles:
    what = 'the maker\'s certificates or collateral, as in trust = ["chain.pem"]'
    return TrustFiles(f"attestation.{key}", kind, paths(table.get("trust"), key, base, what))


def _whole(value: object, key: str, allowed: range) -> int:
    if type(value) is not int or value not in allowed:
        raise ConfigError(
            f"attestation.{key} is {value!r:.80}. Give a whole number from {allowed[0]} to {allowed[-1]}, "
            "without quotes."
        )
    return value


def _min_tcb(value: object) -> dict[str, dict[str, int]]:
    found = {}
    for product, levels in as_table(value, "attestation.min_tcb").items():
        key = f"min_tcb.{printable(product)}"
        if not isinstance(levels, Mapping) or not levels:
            raise ConfigError(
                f"attestation.{key} is not a processor's levels. Write them by product, as in "
                f"min_tcb.milan = {{ snp = 8, microcode = 115 }}.{misplaced(product, _ABOVE)}"
            )
        only_keys(levels, f"attestation.{key}", sev_snp.LEVELS, _ABOVE)
        found[product.lower()] = {
            part: _whole(each, f"{key}.{part}", range(256)) for part, each in levels.items()
        }
    if not found:
        raise ConfigError(f"attestation.min_tcb is empty. Fill it in, or remove it. {_INSPECT}")
    return found


def _statuses(value: object) -> frozenset[str]:
    known = {status.lower(): status for status in intel.STATUSES}
    found = set()
    for each in one_or_more(value) or [None]:
        if (status := known.get(str(each).strip().lower().replace("_", ""))) is None:
            raise ConfigError(f"attestation.tcb_status: {unknown('status', each, intel.STATUSES)}")
        found.add(status)
    return frozenset({intel.UP_TO_DATE, *found})


def _gpu(value: object, base: Path) -> GpuVerifier:
    table, oldest = only_keys(value, "attestation.gpu", _GPU_KEYS, _ABOVE), {}
    for part, (pattern, example) in _VERSIONS.items():
        if (version := table.get(f"min_{part}")) is not None:
            oldest[part] = version.strip().lower() if isinstance(version, str) else ""
            if not matches(pattern, oldest[part]):
                raise ConfigError(
                    f'attestation.gpu.min_{part} is {version!r:.80}. Give a version as in "{example}".'
                )
    allowed = digests(table.get("measurement"), "gpu.measurement", _INSPECT, _SHA_384)
    count = _whole(table.get("count", 1), "gpu.count", range(1, MOST_GPUS + 1))
    rules = Rules("attestation.gpu", allowed, min_versions=oldest)
    return GpuVerifier(_trust(table, "gpu.trust", NVIDIA, base), rules, count)
