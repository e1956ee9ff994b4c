"""The rules for a container, whether Kubernetes, Compose, a Dockerfile or `docker run` describes it."""

import re

from gradward._deploy.checker.config.shell import Flags
from gradward._deploy.checker.context import UNKNOWN, CheckContext, shortened
from gradward._deploy.checker.findings import Location

_HOST_CAPABILITIES = {"ALL", "SYS_ADMIN", "SYS_MODULE", "SYS_RAWIO", "DAC_READ_SEARCH"}
STORE_PORTS = ("29400", "29500")
# The flags of `docker run` that take no value.
_SWITCHES = re.compile(
    r"-[ditqDP]+|-.*=.*|--(rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|debug|tls|tlsverify)"
)


def check_image(context: CheckContext, image: str, location: Location) -> None:
    if not image or image == "scratch" or re.search(rf"@sha256:([0-9a-f]{{64}}|{UNKNOWN}|\$.*)$", image):
        return
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    if image.endswith(UNKNOWN) or "$" in image:
        context.skip(f"The image at {location.file}:{location.line}", "its name comes from a variable")
    elif tag in ("", "main", "master", "nightly", "stable") or tag.startswith("latest"):
        context.add("unpinned-image", "medium", location, f"{shortened(image)} is whatever was pushed last.")
    else:
        context.add(
            "unpinned-image", "low", location, f"{shortened(image)} has a tag, which can move, and no digest."
        )


def is_root(user: str) -> bool:
    return user.partition(":")[0] in ("root", "0")


def check_capability(context: CheckContext, name: str, location: Location) -> None:
    if name.upper().removeprefix("CAP_") in _HOST_CAPABILITIES:
        context.add("privileged", "high", location, f"The capability {name} lets a container reach its host.")


def check_mount(context: CheckContext, path: str, location: Location) -> None:
    if path == "/" or path.endswith(("docker.sock", "containerd.sock", "podman.sock", "crio.sock")):
        context.add(
            "privileged", "high", location, f"Mounting {shortened(path)} gives away the host.", "Remove it."
        )


def check_port(context: CheckContext, mapping: str, location: Location) -> None:
    """`mapping` is Docker's `[HOST:][PUBLISHED:]PORT`."""
    port = mapping.partition("/")[0].rpartition(":")[2]
    if port in STORE_PORTS and not mapping.startswith(("127.", "[::1]")):
        message = f"Port {port}, torch's rendezvous store, is published. Any client can overwrite it."
        context.add("open-store", "high", location, message)


def report_privileged(context: CheckContext, what: str, location: Location) -> None:
    context.add("privileged", "high", location, f"{what} lets code in the container take over its host.")


def report_root(
    context: CheckContext, name: str, location: Location, fix: str, *, no_user: bool = False
) -> None:
    how = "names no user, so it runs as root unless its image says otherwise" if no_user else "runs as root"
    context.add("root-user", "medium", location, f"{name} {how}.", fix)


def report_host_network(context: CheckContext, location: Location) -> None:
    message = "On the host's network every port of the job is exposed, and network policies do not apply."
    context.add("host-network", "high", location, message)


def check_docker_command(context: CheckContext, words: list[str], location: Location) -> None:
    """Check the arguments of a `docker` or `podman` command."""
    verb, *rest = words[_after_flags(words) :] or [""]
    if verb in ("container", "image", "buildx") and rest:
        verb, *rest = rest
    if verb in ("run", "create"):
        _check_run(context, rest, location)
    elif verb == "build":
        context.built_images.update(tag.removesuffix(":latest") for tag in Flags(rest).all("-t", "--tag"))


def _after_flags(words: list[str]) -> int:
    at = 0
    while at < len(words) and (words[at].startswith("-") or words[at] == UNKNOWN):
        at += 1 if _SWITCHES.fullmatch(words[at]) or words[at] == UNKNOWN else 2
    return at


def _check_run(context: CheckContext, words: list[str], location: Location) -> None:
    at = _after_flags(words)
    flags, image = Flags(words[:at]), "".join(words[at : at + 1]) if UNKNOWN not in words[:at] else UNKNOWN
    if image.removesuffix(":latest") not in context.built_images:  # That one is judged by its Dockerfile.
        check_image(context, image, location)
    if flags.get("--privileged") not in (None, "false"):
        report_privileged(context, "--privileged", location)
    if flags.get("--pid") == "host":
        report_privileged(context, "--pid=host", location)
    if flags.get("--network", "--net") == "host":
        report_host_network(context, location)
    if is_root(flags.get("--user", "-u") or ""):
        context.add("root-user", "medium", location, "The container is told to run as root.")
    for name in flags.all("--cap-add"):
        check_capability(context, name, location)
    for volume in flags.all("-v", "--volume"):
        check_mount(context, volume.partition(":")[0], location)
    for mapping in flags.all("-p", "--publish"):
        check_port(context, mapping, location)
