"""Compose files."""

from gradward._deploy.posture.containers import rules
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.commands import Script
from gradward._deploy.posture.launch.shell import substitute
from gradward._deploy.posture.survey import Survey, quoted
from gradward._deploy.posture.yaml_nodes import Node

_FIX = 'Give the service a line such as `user: "10001:10001"`.'


def read_compose(survey: Survey, document: Node) -> None:
    services = document["services"].fields()
    built = {service["image"].text for service in services.values() if service["build"]}

    def value(node: Node) -> str:
        return substitute(node.text, survey.environment)

    for name, service in services.items():
        # An image that is built here is judged by its Dockerfile.
        pulled = service["image"] and service["image"].text not in built
        if pulled:
            rules.check_image(survey, value(service["image"]), service["image"].place)
        if rules.is_root(value(service["user"])):
            survey.add("root-user", "medium", service["user"].place, f"{quoted(name)} runs as root.", _FIX)
        elif pulled and not service["user"] and not service["extends"]:
            message = f"{quoted(name)} names no user, so it runs as root unless its image says otherwise."
            survey.add("root-user", "medium", service.place, message, _FIX)
        if value(service["privileged"]).lower() in ("true", "yes", "on"):
            rules.privileged(survey, "Privileged mode", service["privileged"].place)
        if value(service["pid"]) == "host":
            rules.privileged(survey, "Sharing the host's processes", service["pid"].place)
        if value(service["network_mode"]).lower() == "host":
            rules.host_network(survey, service["network_mode"].place)
        for capability in service["cap_add"]:
            rules.check_capability(survey, capability.text, capability.place)
        for volume in service["volumes"]:
            rules.check_mount(survey, volume["source"].text or volume.text.partition(":")[0], volume.place)
        for port in service["ports"]:
            rules.check_port(
                survey, value(port) or f"{port['host_ip'].text}:{port['target'].text}", port.place
            )

        script = Script(survey, service.place.file or "")
        for file in [*service["env_file"]] or [service["env_file"]]:
            script.source(file.text or file["path"].text, file.place)
        for key, node in service["environment"].fields().items():
            if node:
                script.set(key, value(node), node.place)
        for node in service["environment"]:
            if "=" in node.text:
                script.set(*value(node).partition("=")[::2], node.place)
        read_command(script, service["entrypoint"], service["command"])
        script.finish()


def read_command(script: Script, *parts: Node) -> None:
    """Each part is a list of words or a line of shell, and together they are one command."""
    plain = []
    for node in (word for part in parts for word in [*part] or [part] if word.text):
        if " " in node.text and not node.text.startswith("-"):
            script.read(node.text.replace("$$", "$"), node.first_line, depth=1)
        else:
            plain.append(node)
    if plain:
        place = next(part.place for part in parts if part)
        last = Place(place.file, place.line, max(word.place.line or 1 for word in plain))
        script.run([word for node in plain for word in substitute(node.text, script.variables).split()], last)
