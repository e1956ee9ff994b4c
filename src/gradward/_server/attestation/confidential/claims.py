"""What a piece of evidence says about the machine that made it, whoever the maker is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradward._base.errors import RefusedError

LARGEST_EVIDENCE = 32 << 10

# The checks that may be left undone, by the name that the status, the log and the report give them.
UNCHECKED = {
    "root": "The root certificate is not one that gradward knows as the maker's. Make sure of its source.",
    "revocation": "The trust files lack the revocation list of a CA in the chain.",
    "device-revocation": "Only NVIDIA's online service says whether a single GPU is revoked.",
    "firmware": "The firmware was not compared with a lowest level.",
    "debug": "A GPU's report has no debug flag, and the trust files lack the RIM of its driver or VBIOS.",
    "kernel": "The measurement is of the VM's firmware. Only pinning rtmr1 and rtmr2 covers its kernel.",
}


@dataclass(frozen=True)
class Claims:
    """The fields of a report. They can be believed only if a maker's `verify` returned them."""

    measurement: str
    debug: bool | None  # None if the evidence does not say.
    report_data: bytes  # What the guest asked to have signed.
    registers: Mapping[str, str] = field(default_factory=dict)  # Further measurements that can be pinned.
    firmware: Mapping[str, Any] = field(default_factory=dict)
    machine: str | None = None
    vmpl: int | None = None
    unsafe: str | None = None  # A setting besides debugging that opens the guest to its host, as a sentence.
    root: str | None = None
    unchecked: tuple[str, ...] = ()  # Keys of UNCHECKED.

    def describe_firmware(self) -> str:
        parts = {
            key: " ".join(each) if isinstance(each, list) else each for key, each in self.firmware.items()
        }
        return ", ".join(f"{key} {value}" for key, value in parts.items() if value != "") or "unknown"


def unreadable(what: str, why: str) -> RefusedError:
    return RefusedError(
        f"The evidence is not {what}: {why}. Check its kind, and that it is whole and unchanged.",
        "malformed",
    )


def bad_signature(why: str) -> RefusedError:
    return RefusedError(
        f"The evidence does not verify: {why}. It was altered, or the certificate is another machine's.",
        "bad-signature",
    )


def missing(what: str) -> RefusedError:
    return RefusedError(
        f"The trust files lack {what}. Get it from the maker, and add it.", "missing-collateral"
    )
