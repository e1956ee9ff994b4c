"""What is wrong with a container, whichever file describes it."""

import re

from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.flags import Flags
from gradward._deploy.posture.survey import UNKNOWN, Survey, quoted

_POWERS = {"ALL", "SYS_ADMIN", "SYS_MODULE", "SYS_RAWIO", "DAC_READ_SEARCH"}
STORE_PORTS = ("29400", "29500")
# The flags of `docker run` that take no value.
_SWITCHES = re.compile(
    r"-[ditqDP]+|-.*=.*|--(rm|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|oom-kill-disable|sig-proxy|debug|tls|tlsverify)"
)


def check_image(survey: Survey, image: str, place: Place) -> None:
    if not image or image == "scratch" or re.search(rf"@sha256:([0-9a-f]{{64}}|{UNKNOWN}|\$.*)$", image):
        return
    tag = image.partition("@")[0].rpartition("/")[2].partition(":")[2]
    if image.endswith(UNKNOWN) or "$" in image:
        survey.skip(f"The image at {place.file}:{place.line}", "its name comes from a variable")
    elif tag in ("", "main", "master", "nightly", "stable") or tag.startswith("latest"):
        survey.add("unpinned-image", "medium", place, f"{quoted(image)} is whatever was pushed last.")
    else:
        survey.add(
            "unpinned-image", "low", place, f"{quoted(image)} has a tag, which can move, and no digest."
        )


def is_root(user: str) -> bool:
    return user.partition(":")[0] in ("root", "0")


def check_capability(survey: Survey, name: str, place: Place) -> None:
    if name.upper().removeprefix("CAP_") in _POWERS:
        survey.add("privileged", "high", place, f"The capability {name} lets a container reach its host.")


def check_mount(survey: Survey, path: str, place: Place) -> None:
    if path == "/" or path.endswith(("docker.sock", "containerd.sock", "podman.sock", "crio.sock")):
        survey.add("privileged", "high", place, f"Mounting {quoted(path)} gives away the host.", "Remove it.")


def check_port(survey: Survey, mapping: str, place: Place) -> None:
    """`mapping` is Docker's `[HOST:][PUBLISHED:]PORT`."""
    port = mapping.partition("/")[0].rpartition(":")[2]
    if port in STORE_PORTS and not mapping.startswith(("127.", "[::1]")):
        message = f"Port {port}, torch's rendezvous store, is published. Any client can overwrite it."
        survey.add("open-store", "high", place, message)


def privileged(survey: Survey, what: str, place: Place) -> None:
    survey.add("privileged", "high", place, f"{what} lets code in the container take over its host.")


def host_network(survey: Survey, place: Place) -> None:
    message = "On the host's network every port of the job is exposed, and network policies do not apply."
    survey.add("host-network", "high", place, message)


def check_engine(survey: Survey, words: list[str], place: Place) -> None:
    """The arguments of `docker`."""
    verb, *rest = words[_after_flags(words) :] or [""]
    if verb in ("container", "image", "buildx") and rest:
        verb, *rest = rest
    if verb in ("run", "create"):
        _check_run(survey, rest, place)
    elif verb == "build":
        survey.built.update(tag.removesuffix(":latest") for tag in Flags(rest).all("-t", "--tag"))


def _after_flags(words: list[str]) -> int:
    at = 0
    while at < len(words) and (words[at].startswith("-") or words[at] == UNKNOWN):
        at += 1 if _SWITCHES.fullmatch(words[at]) or words[at] == UNKNOWN else 2
    return at


def _check_run(survey: Survey, words: list[str], place: Place) -> None:
    at = _after_flags(words)
    flags, image = Flags(words[:at]), "".join(words[at : at + 1]) if UNKNOWN not in words[:at] else UNKNOWN
    if image.removesuffix(":latest") not in survey.built:  # That one is judged by its Dockerfile.
        check_image(survey, image, place)
    if flags.get("--privileged") not in (None, "false"):
        privileged(survey, "--privileged", place)
    if flags.get("--pid") == "host":
        privileged(survey, "--pid=host", place)
    if flags.get("--network", "--net") == "host":
        host_network(survey, place)
    if is_root(flags.get("--user", "-u") or ""):
        survey.add("root-user", "medium", place, "The container is told to run as root.")
    for name in flags.all("--cap-add"):
        check_capability(survey, name, place)
    for volume in flags.all("-v", "--volume"):
        check_mount(survey, volume.partition(":")[0], place)
    for mapping in flags.all("-p", "--publish"):
        check_port(survey, mapping, place)
