"""Holds the claims of genuine evidence against what a job allows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gradward._base.errors import RefusedError
from gradward._server.attestation.confidential.claims import Claims

_UPDATE = "Update that machine and start the guest again, or lower the policy."


def check_protected(claims: Claims) -> None:
    """Refuse a guest whose host can read or change it. No policy allows one."""
    if claims.debug:
        raise RefusedError(
            "The guest was started with debugging on, so its host can read and change its memory. Start it "
            "with debugging off.",
            "debug-guest",
        )
    if claims.unsafe:
        raise RefusedError(
            f"It is not safe from its host. {claims.unsafe} Start it with production settings.",
            "unsafe-guest",
        )


def version_parts(version: str) -> tuple[int, ...]:
    """Sorts versions such as 550.90.07 and 96.00.9f.00.01. Decimal parts keep their order as hexadecimal."""
    return tuple(int(part, 16) for part in version.split("."))


@dataclass(frozen=True)
class Rules:
    """What a job allows of one kind of device. `key` is its table in job.toml."""

    key: str
    measurements: frozenset[str]
    registers: Mapping[str, frozenset[str]] = field(default_factory=dict)
    vmpl: int = 0
    min_tcb: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # AMD's, by product and part.
    statuses: frozenset[str] = frozenset()  # Intel's.
    min_versions: Mapping[str, str] = field(default_factory=dict)  # NVIDIA's, by part.

    @property
    def has_floor(self) -> bool:
        return bool(self.min_tcb) or self.min_versions.keys() == {"driver", "vbios"}

    @property
    def pins_kernel(self) -> bool:
        return {"rtmr1", "rtmr2"} <= self.registers.keys()

    def check(self, claims: Claims) -> tuple[str, ...]:
        """Returns the checks that neither the trust files nor these rules could make."""
        check_protected(claims)
        if claims.vmpl is not None and claims.vmpl > self.vmpl:
            raise RefusedError(
                f"The report was asked for at VMPL {claims.vmpl}, a lower privilege than {self.key}.vmpl, "
                f"which is {self.vmpl}. If the guest runs at that level under an SVSM, raise that key.",
                "unsafe-guest",
            )
        if why := self._too_old(claims):
            raise RefusedError(f"The firmware is below the policy: {why}. {_UPDATE}", "old-firmware")
        self._check_measurements(claims)
        settled = {"firmware": self.has_floor, "kernel": self.pins_kernel}
        return tuple(each for each in claims.unchecked if not settled.get(each))

    def _too_old(self, claims: Claims) -> str | None:
        firmware = claims.firmware
        if self.statuses and firmware.get("status") not in self.statuses:
            return f"Intel gives it {claims.describe_firmware()}, which is not in {self.key}.tcb_status"
        if self.min_tcb:
            key = f"{self.key}.min_tcb.{firmware['product']}"
            if firmware["product"] not in self.min_tcb:
                return f"there is no {key}, so no level of that processor is allowed"
            for part, least in self.min_tcb[firmware["product"]].items():
                if firmware.get(part, -1) < least:
                    return (
                        f"its {part} level is {firmware.get(part, 'not certified')}, and {key} needs {least}"
                    )
        for part, oldest in self.min_versions.items():
            found = firmware.get(part)
            if found is None or version_parts(found) < version_parts(oldest):
                return f"its {part} is {found or 'not stated'}, and {self.key}.min_{part} is {oldest}"
        return None

    def _check_measurements(self, claims: Claims) -> None:
        pairs = [("measurement", claims.measurement, self.measurements)]
        pairs += [
            (f"registers.{name}", claims.registers[name], each) for name, each in self.registers.items()
        ]
        if wrong := [(key, found) for key, found, allowed in pairs if found not in allowed]:
            said = " ".join(f"{found} is not in {self.key}.{key}." for key, found in wrong[:4])
            raise RefusedError(
                f"It runs other code than the policy allows: {said} If the change is meant, add the new "
                "value to job.toml; if not, examine the machine.",
                "measurement-changed",
            )
