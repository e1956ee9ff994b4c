"""Reads `deploy/` into what an engine would give each container."""

import json
import re
import shlex
import string
from dataclasses import dataclass, field
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
WORKERS = ("alder", "birch", "cedar", "elm")


@dataclass
class Container:
    command: list[str]
    user: int
    variables: dict[str, str]
    probes: list[list[str] | int]  # A command, or a port to connect to.
    # By target: (source, writable). With no source it is a new, empty folder.
    mounts: dict[str, tuple[Path | None, bool]] = field(default_factory=dict)


def instructions(name):
    """The arguments of each such instruction in the Dockerfile's last stage."""
    stage = re.split("^FROM ", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""), flags=re.MULTILINE)[
        -1
    ]
    return re.findall(rf"^{name} (.*)$", stage, re.MULTILINE)


def image():
    """A container with nothing but the image's defaults."""
    return Container(
        json.loads(instructions("CMD")[0]),
        int(instructions("USER")[0].partition(":")[0]),
        dict(pair.split("=") for pair in shlex.split(instructions("ENV")[0])),
        [json.loads(instructions("HEALTHCHECK")[0].partition("CMD")[2])],
    )


def job_files():
    (copied,) = (line.split()[:-1] for line in instructions("COPY") if line.endswith(" /job/"))
    return [path for pattern in copied for path in ROOT.glob(pattern)]


def compose():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())


def kubernetes(name, worker=WORKERS[0]):
    """The documents of one file, as envsubst fills them in."""
    text = string.Template((DEPLOY / "kubernetes" / name).read_text())
    return list(yaml.safe_load_all(text.substitute(IMAGE="gradward", DIGEST="0" * 64, WORKER=worker)))


def from_compose(service, keys, volumes):
    whole, container = compose(), image()
    spec = whole["services"][service]
    container.command = spec.get("entrypoint", []) + spec.get("command", container.command)
    container.user = int(spec["user"].partition(":")[0])
    container.variables |= spec["environment"]
    if check := spec.get("healthcheck"):
        container.probes = [] if check.get("disable") else [check["test"][1:]]
    container.mounts = {each.partition(":")[0]: (None, True) for each in spec["tmpfs"]}
    for name, target in (each.split(":") for each in spec.get("volumes", ())):
        container.mounts[target] = volumes / name, True
    for kind in "configs", "secrets":
        for each in spec.get(kind, ()):
            source = re.sub(r"\$\{KEYS:\?.*?}", str(keys), whole[kind][each["source"]]["file"])
            container.mounts[each["target"]] = DEPLOY / source, False
    return container


def from_kubernetes(documents, objects, volumes):
    """`objects` has a folder for each secret and config map."""
    (pod,) = (each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Job")
    (spec,), container = pod["containers"], image()
    container.command = spec.get("command", container.command)
    container.user = pod["securityContext"]["runAsUser"]
    for each in spec["env"]:
        bound, resource = each["valueFrom"]["resourceFieldRef"]["resource"].split(".")
        container.variables[each["name"]] = spec["resources"][bound][resource]
    ports = {each["name"]: each["containerPort"] for each in spec.get("ports", ())}
    container.probes = [
        probe["exec"]["command"] if "exec" in probe else ports[probe["tcpSocket"]["port"]]
        for key, probe in spec.items()
        if key.endswith("Probe")
    ]
    for mount in spec["volumeMounts"]:
        match next(each for each in pod["volumes"] if each["name"] == mount["name"]):
            case {"secret": {"secretName": name}} | {"configMap": {"name": name}}:
                source = objects / name
            case {"persistentVolumeClaim": {"claimName": name}}:
                source = volumes / name
            case {"emptyDir": _}:
                source = None
        container.mounts[mount["mountPath"]] = source, not mount.get("readOnly")
    return container
