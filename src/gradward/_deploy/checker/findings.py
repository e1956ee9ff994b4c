"""Every kind of finding, with its usual fix."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Severity = Literal["high", "medium", "low"]
SEVERITIES: tuple[Severity, ...] = ("high", "medium", "low")


class FindingKind(NamedTuple):
    area: str
    title: str
    fix: str


# Findings of one severity are ranked in this order.
KINDS = {
    "manifest-mismatch": FindingKind(
        "supply",
        "Code differs from its signed manifest",
        "Restore the signed version. If the change is yours, review it and run `gradward data sign` again.",
    ),
    "undefended-reduction": FindingKind(
        "code",
        "Gradients are averaged with no defence",
        "Call gradward.protect(model, optimizer) on every rank, after wrapping the model.",
    ),
    "guard-off": FindingKind(
        "code", "The guard bounds nothing", "Use the default rule and action, and unset GRADWARD_MODE."
    ),
    "torch-load": FindingKind(
        "code",
        "torch.load may run code from the file",
        "Pass weights_only=True and pin a current torch, or use safetensors.",
    ),
    "pickle": FindingKind(
        "code", "Unpickling runs code from its input", "Store JSON, safetensors or plain arrays instead."
    ),
    "object-collective": FindingKind(
        "code",
        "A collective unpickles what peers send",
        "Send tensors instead, such as JSON's bytes in a uint8 tensor.",
    ),
    "remote-code": FindingKind(
        "code",
        "Code from a remote repository is run",
        "Copy the code into the project and review it, or pin it to a reviewed commit's full hash.",
    ),
    "executed-file": FindingKind(
        "code",
        "A file is run as code",
        "Read settings as TOML or JSON, and values with ast.literal_eval. Import code as a module.",
    ),
    "tls-verification-off": FindingKind(
        "code",
        "TLS verification is off",
        "Leave verification on. For a private CA, give the path of its certificate instead.",
    ),
    "plain-http": FindingKind(
        "code", "A download is not encrypted", "Use https, and check the download's SHA-256 or its manifest."
    ),
    "privileged": FindingKind(
        "containers",
        "A container has power over its host",
        "Remove the setting. Ask for GPUs and RDMA as devices, which needs at most the capability IPC_LOCK.",
    ),
    "key-permissions": FindingKind(
        "channel", "Other users can get at a private key", "Run `chmod 600` on it."
    ),
    "writable-store": FindingKind(
        "channel",
        "Other users can write the rendezvous file",
        "Put the file in a folder of mode 700 that belongs to the job's user.",
    ),
    "open-store": FindingKind(
        "channel",
        "The rendezvous store takes any client",
        "Let only the job's hosts reach its port, with a firewall or a network policy. On one machine, a "
        "file:// store in a folder of mode 700 opens no such port.",
    ),
    "plaintext-channel": FindingKind(
        "channel",
        "Ranks talk with no encryption, authentication or integrity check",
        "Join the hosts with `gradward wireguard` and use the variables that it gives, or use "
        "`gradward serve`.",
    ),
    "certificate-expiry": FindingKind(
        "channel",
        "A certificate is out of date, or soon will be",
        "Renew it, with `gradward ca renew` if that issued it.",
    ),
    "vulnerable-dependency": FindingKind(
        "supply", "A dependency has a known vulnerability", "No fixed release is known. Read the advisory."
    ),
    "host-network": FindingKind(
        "containers",
        "A container shares its host's network",
        "Give it a network of its own, and publish only the ports that others need.",
    ),
    "no-tolerance": FindingKind(
        "topology",
        "The job withstands no bad worker",
        "Use three or more workers, and a rule and topology that suit their number.",
    ),
    "root-user": FindingKind(
        "containers", "A container may run as root", "Run it as a user with a number other than 0."
    ),
    "no-network-policy": FindingKind(
        "containers",
        "No network policy guards a pod",
        "Add a NetworkPolicy that selects the pod and lets in only the job's own pods.",
    ),
    "unpinned-image": FindingKind(
        "containers", "An image can change under its name", "Name it by digest: IMAGE:TAG@sha256:DIGEST."
    ),
    "unpinned-download": FindingKind(
        "supply",
        "A model or data set can change under its name",
        "Pass revision= the full hash of a commit that you have reviewed, or load a folder of your own.",
    ),
    "unpinned-requirement": FindingKind(
        "supply", "A requirement is not pinned", "Pin it with ==, or install from a lock file with hashes."
    ),
    "predictable-sharding": FindingKind(
        "code",
        "Outsiders can tell which worker gets which sample",
        "Deal the samples with gradward.data.KeyedSampler and a secret key.",
    ),
    "not-examined": FindingKind(
        "check", "A file could not be examined", "Mend the file, or suppress this with a reason."
    ),
    "not-audited": FindingKind(
        "check",
        "Known vulnerabilities could not be looked up",
        "Install gradward[audit] and let it reach its service, or pass --offline to do without.",
    ),
    "bad-suppression": FindingKind(
        "check",
        "A suppression has no effect",
        "Write `# gradward: ignore[ID] REASON`, or `ID FILES REASON` in .gradward-ignore.",
    ),
}
# What was not checked could hide a finding of any severity, so these fail under every `fail_on`.
INCOMPLETE = ("not-examined", "not-audited")


@dataclass(frozen=True)
class Location:
    """A file and line. `file` counts from the checked folder. None is the environment or the running job."""

    file: str | None = None
    line: int | None = None
    last: int | None = None  # Where a statement of several lines ends.


@dataclass(frozen=True)
class Finding:
    """One problem at one location. `id` is a key of `KINDS`."""

    id: str
    severity: Severity
    location: Location
    message: str
    fix: str
    once: bool = False  # Reported once for the project, with its other locations listed.

    @property
    def rank(self) -> tuple[int, int, str, int, str]:
        kind, location = list(KINDS).index(self.id), self.location
        return SEVERITIES.index(self.severity), kind, location.file or "", location.line or 0, self.message
