"""The measurements that a policy allows, and the refusal of any other."""

from dataclasses import dataclass

from gradward._base.errors import RefusedError
from gradward._base.text import printable
from gradward._server.attestation.interface import SELF_REPORTED, Message
from gradward._server.attestation.measurement import LONGEST_NAME, MOST_CHANGES, PARTS
from gradward._server.attestation.messages import digest, items, malformed


@dataclass(frozen=True)
class Allowed:
    code: frozenset[str]
    packages: frozenset[str]

    def check(self, evidence: Message, kind: str) -> str:
        """The measurement in `evidence`, if it is allowed."""
        claimed = {part: digest(evidence.get(part), part).hex() for part in PARTS}
        changed = items(evidence.get("changed"), "changed", MOST_CHANGES)
        if not all(isinstance(name, str) and len(name) <= LONGEST_NAME for name in changed):
            raise malformed("changed is not a list of short names")
        wrong = [part for part in PARTS if claimed[part] not in getattr(self, part)]
        if not wrong:
            return ":".join(claimed.values())
        label = f"{SELF_REPORTED} " * (kind == SELF_REPORTED)
        said = [
            f"The {label}measurement of the worker's {part}, {claimed[part]}, is not in attestation.{part}."
            for part in wrong
        ]
        if changed:
            said.append(f"It says that these changed as it ran: {printable(', '.join(changed))}.")
        said.append(
            "If the change is meant, add the new value to job.toml; if not, restore the worker. "
            "`gradward attest measure --json` lists each file and package, to compare with a good machine."
        )
        raise RefusedError(" ".join(said), f"{wrong[0]}-changed")
