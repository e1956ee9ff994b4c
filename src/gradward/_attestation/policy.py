"""The `[attestation]` table of job.toml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._attestation.allowed import Allowed
from gradward._attestation.interface import KINDS, Verifier
from gradward._attestation.measurement import PARTS
from gradward._attestation.self_reported import SelfReportedVerifier
from gradward._errors import ConfigError, unknown
from gradward._text import printable

_TPM_KEYS = ("roots", "pcrs", "machines")
_KEYS = ("kind", "every", *PARTS, *_TPM_KEYS)
_MEASURE = "`gradward attest measure` on a good worker prints it."
_YEAR = 365 * 86_400


@dataclass(frozen=True)
class Policy:
    """Which evidence a worker must give before it joins, and again after `every` seconds."""

    kind: str
    every: float
    verifier: Verifier

    @classmethod
    def from_table(cls, table: Mapping[str, Any], base: Path) -> "Policy":
        """Paths in `table` are relative to `base`."""
        for key in _table(table, "attestation"):
            if key not in _KEYS:
                raise _unknown_key(key)
        kind, every = _kind(table.get("kind")), _every(table.get("every", 600))
        allowed = Allowed(*(_digests(table.get(part), part) for part in PARTS))
        for key in _TPM_KEYS:
            if key in table:
                raise ConfigError(
                    f'attestation.{key} cannot be checked without a TPM. Set kind = "tpm", or remove it.'
                )
        return cls(kind, every, SelfReportedVerifier(allowed))


def _unknown_key(key: str) -> ConfigError:
    # Matched without the prefix, which would make every key look near.
    return ConfigError(f"attestation.{printable(key)}: {unknown('key', key, _KEYS)}")


def _table(value: object, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a table. Write [{key}] on a line, and its keys below.")
    return value


def _kind(value: object) -> str:
    if value is None:
        raise ConfigError('attestation.kind is missing. Set it to "tpm", or to "self-reported" without one.')
    kind = str(value).strip().lower().replace("_", "-")
    if kind not in KINDS:
        raise ConfigError(f"attestation.kind: {unknown('kind', value, KINDS)}")
    return kind


def _every(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _YEAR:
        raise ConfigError(
            f"attestation.every is {value!r}. Give seconds, above 0 and up to a year, such as every = 600."
        )
    return float(value)


def _digests(value: object, key: str) -> frozenset[str]:
    """One SHA-256 or a list of them, as gradward, tpm2-tools or openssl print them."""
    if value is None or value == []:
        raise ConfigError(f"attestation.{key} has no value. {_MEASURE}")
    found = set()
    for each in value if isinstance(value, list) else [value]:
        text = each.strip().lower() if isinstance(each, str) else ""
        text = text.removeprefix("sha256:").removeprefix("0x").replace(":", "")
        if not re.fullmatch(r"[0-9a-f]{64}", text):
            raise ConfigError(
                f"attestation.{key} has {each!r}, which is not 64 hexadecimal digits in quotes. {_MEASURE}"
            )
        found.add(text)
    return frozenset(found)
