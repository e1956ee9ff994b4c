"""Checks the values under `[attestation]` that several kinds share. Each error names the key and the fix."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, unknown
from gradward._base.text import printable
from gradward._server.attestation.measurement import PARTS, AllowList
from gradward._server.attestation.messages import DIGEST

MEASURE = "`gradward attest measure` on a good worker prints it."


def as_table(value: object, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a table. Write [{key}] on a line, and its keys below.")
    return value


def only_keys(
    value: object, key: str, known: Collection[str], above: Collection[str] = ()
) -> Mapping[str, Any]:
    """The table at `key`, if it has no others than `known`. Those of `above` belong to `[attestation]`."""
    table = as_table(value, key)
    for name in table:
        if name not in known:  # Matched without the prefix, which would make every key look near.
            raise ConfigError(
                f"{key}.{printable(name)}: {unknown('key', name, known)}{misplaced(name, above)}"
            )
    return table


def misplaced(key: str, above: Collection[str]) -> str:
    return f" Move {key} up, to just below [attestation]." if key in above else ""


def one_or_more(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def digests(value: object, key: str, fix: str, size: int = DIGEST) -> frozenset[str]:
    """One digest of `size` bytes or a list of them, as gradward, tpm2-tools or openssl print them."""
    if value is None or value == []:
        raise ConfigError(f"attestation.{key} has no value. {fix}")
    found = set()
    for each in one_or_more(value):
        text = "".join(each.lower().split()) if isinstance(each, str) else ""
        text = re.sub(r"^(sha256:|sha384:)?(0x)?|:", "", text)
        if not re.fullmatch(rf"[0-9a-f]{{{2 * size}}}", text):
            raise ConfigError(
                f"attestation.{key} has {each!r}, which is not {2 * size} hexadecimal digits in quotes. {fix}"
            )
        found.add(text)
    return frozenset(found)


def allow_list(table: Mapping[str, Any]) -> AllowList:
    return AllowList(*(digests(table.get(part), part, MEASURE) for part in PARTS))


def paths(value: object, key: str, base: Path, what: str) -> list[Path]:
    names = one_or_more(value)
    if not names or not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
        raise ConfigError(f"attestation.{key} must name {what}.")
    return [base / os.path.expanduser(name) for name in names]


def machines(value: object, above: Collection[str], fix: str = MEASURE) -> dict[str, frozenset[str]] | None:
    if value is None:
        return None
    table = as_table(value, "attestation.machines")
    if not table:
        raise ConfigError(
            'attestation.machines is empty, so no worker could join. Add NAME = "FINGERPRINT" for each '
            "worker, or remove the table."
        )
    for name, listed in table.items():
        if isinstance(listed, Mapping) or name in above:
            raise ConfigError(
                f"attestation.machines.{printable(name)} is not a worker's name."
                + (misplaced(name, above) or " Put a name that has dots in quotes.")
            )
    return {name: digests(listed, f"machines.{printable(name)}", fix) for name, listed in table.items()}
