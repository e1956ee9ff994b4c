"""Checks the privacy budget that each worker says it has spent. A count that falls means a lost ledger."""

from typing import Any

from gradward._base.errors import RefusedError
from gradward._base.text import plural
from gradward._core import claim_from
from gradward._server.protocol.wire import Header, malformed

PRIVACY_RESET = "privacy_reset"
_ROUNDING = 1e-3  # Releases of the accountant may differ in an epsilon's last digits.
_NEW_NAME = "If it trains on other samples, give it a certificate with another name."

# A claim, its `steps`, and the `process` that first reported that many. Empty for a worker without privacy.
PrivacyRecord = dict[str, Any]


def check_privacy_claim(name: str, kept: PrivacyRecord | None, header: Header) -> PrivacyRecord | None:
    """The worker's record after this call, given the one `kept`. Refuses a call that hides spending."""
    fields, process = header.get("privacy", dict), header.get("process", int)
    brings_gradient = header.get("bytes", int) is not None
    if fields is None:
        if _has_spent(kept):
            raise RefusedError(
                f"Worker {name!r} was private in this job, and has come back without make_private(). One "
                f"gradient without noise would void its guarantee. Call make_private() again. {_NEW_NAME}",
                "privacy_dropped",
            )
        return {} if brings_gradient or kept == {} else None
    if kept == {}:
        raise RefusedError(
            f"Worker {name!r} has sent gradients without noise in this job, so no epsilon would hold for its "
            f"samples. Start a new job. {_NEW_NAME}",
            "privacy_late",
        )
    claim, steps = claim_from(fields), fields.get("steps", 0)
    if claim is None or type(steps) is not int or not 0 <= steps < 2**63:
        raise malformed("privacy lacks a number, or has one that is out of range")
    new = {**claim, "steps": steps, "process": process}
    if not kept or not _has_spent(kept):
        return new
    # Two processes that count alike each have a ledger of their own, and together spend twice what they say.
    counted_twice = brings_gradient and 0 < steps == kept["steps"] and process != kept["process"]
    if counted_twice or _is_behind(new, kept):
        raise _reset(name, kept, new)
    return new | {"process": kept["process"]} if steps == kept["steps"] else new


def _has_spent(record: PrivacyRecord | None) -> bool:
    return bool(record and (record["steps"] or record["epsilon"]))


def _is_behind(new: PrivacyRecord, kept: PrivacyRecord) -> bool:
    if new["steps"] < kept["steps"] or not _has_spent(new):
        return True
    # The same steps have a lower epsilon only at a higher delta.
    return bool(new["delta"] <= kept["delta"] and new["epsilon"] < kept["epsilon"] * (1 - _ROUNDING))


def _reset(name: str, kept: PrivacyRecord, new: PrivacyRecord) -> RefusedError:
    return RefusedError(
        f"Worker {name!r} has already spent {plural(kept['steps'], 'private step')} (epsilon "
        f"{kept['epsilon']:.3g}) in this job, and this process counts {new['steps']:,} (epsilon "
        f"{new['epsilon']:.3g}). Its privacy ledger is lost, older or another process's, so it would spend "
        f"its budget again. Restart it with the ledger that counted them. {_NEW_NAME}",
        PRIVACY_RESET,
    )
