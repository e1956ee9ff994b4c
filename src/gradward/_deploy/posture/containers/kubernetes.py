"""Kubernetes manifests. Any resource that holds a pod's template counts, such as a PyTorchJob."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradward._deploy.posture.containers import rules
from gradward._deploy.posture.containers.compose import read_command
from gradward._deploy.posture.launch.commands import Script
from gradward._deploy.posture.launch.flags import count
from gradward._deploy.posture.survey import UNKNOWN, Launch, Survey, in_tests, quoted
from gradward._deploy.posture.yaml_nodes import Node

_FIX = "Set `runAsNonRoot: true` and a `runAsUser` other than 0 in its securityContext."
# Controllers add labels like these, so a manifest does not show them.
_ADDED = ("job-name", "kubeflow.org/", "kubernetes.io/job-", "jobset.sigs.k8s.io/", "kubernetes.io/pod-")


@dataclass(frozen=True)
class _Pod:
    resource: Node
    labels: dict[str, str]
    spec: Node


def read_resources(survey: Survey, documents: Sequence[Node]) -> None:
    """All of a project's at once, since a policy or an image's pin may be in another file."""
    resources = [item for each in documents for item in ([*each["items"]] or [each])]
    policies = [
        each
        for each in resources
        if each["kind"].text.endswith("NetworkPolicy") and not in_tests(each.place.file)
    ]
    overrides = [image for each in resources if _is_kustomization(each) for image in each["images"]]
    for resource in resources:
        launches = len(survey.launches)
        pods = [pod for pod in _pods(resource) if _read_pod(survey, pod, overrides)]
        if resource["kind"].text == "PyTorchJob":
            _read_replicas(survey, resource, launches)
        if exposed := [pod for pod in pods if not _fenced(pod, policies)]:
            name = f"{resource['kind'].text} {exposed[0].resource['metadata']['name'].text}".strip()
            message = (
                f"No network policy limits who can connect to {quoted(name)}: any pod in the cluster can."
            )
            survey.add("no-network-policy", "medium", resource["kind"].place, message)
        elif pods and not any(pod.spec["hostNetwork"].is_true for pod in pods):
            survey.fenced.update(launch.place for launch in survey.launches[launches:])
        if resource["kind"].text == "Service" and resource["spec"]["type"].text in (
            "NodePort",
            "LoadBalancer",
        ):
            for port in resource["spec"]["ports"]:
                rules.check_port(survey, port["targetPort"].text or port["port"].text, port.place)


def _is_kustomization(resource: Node) -> bool:
    return resource["kind"].text == "Kustomization" or "kustomization." in (resource.place.file or "")


def _pods(resource: Node) -> Iterator[_Pod]:
    for node in resource.descendants():
        if any(node["spec"]["containers"]):
            labels = {key: value.text for key, value in node["metadata"]["labels"].fields().items()}
            yield _Pod(resource, labels, node["spec"])


def _read_pod(survey: Survey, pod: _Pod, overrides: Sequence[Node]) -> bool:
    """Whether it is a whole pod. A patch names no image, and what it leaves out is set elsewhere."""
    spec, whole = pod.spec, False
    if spec["hostNetwork"].is_true:
        rules.host_network(survey, spec["hostNetwork"].place)
    if spec["hostPID"].is_true:
        rules.privileged(survey, "Sharing the host's processes", spec["hostPID"].place)
    for volume in spec["volumes"]:
        rules.check_mount(survey, volume["hostPath"]["path"].text, volume["hostPath"].place)
    for container in (*spec["initContainers"], *spec["containers"], *spec["ephemeralContainers"]):
        own, name = container["securityContext"], quoted(container["name"].text or "The container")
        context = spec["securityContext"].fields() | own.fields()
        user, non_root = (context.get(key, own[key]) for key in ("runAsUser", "runAsNonRoot"))
        if own["privileged"].is_true:
            rules.privileged(survey, "Privileged mode", own["privileged"].place)
        for capability in own["capabilities"]["add"]:
            rules.check_capability(survey, capability.text, capability.place)
        if user.text == "0":
            survey.add("root-user", "medium", user.place, f"{name} runs as root.", _FIX)
        if image := container["image"]:
            whole = True
            rules.check_image(survey, _overridden(image.text, overrides), image.place)
            if not user and not non_root.is_true:
                message = f"{name} names no user, so it runs as root unless its image says otherwise."
                survey.add("root-user", "medium", (non_root or container).place, message, _FIX)
        for port in container["ports"]:
            if port["hostPort"]:
                rules.check_port(survey, f"{port['hostIP'].text}:{port['containerPort'].text}", port.place)
        script = Script(survey, spec.place.file or "")
        for variable in container["env"]:
            value = UNKNOWN if variable["valueFrom"] else variable["value"].text
            script.set(variable["name"].text, value, variable["value"].place)
        read_command(script, container["command"], container["args"])
        script.finish()
    return whole


def _read_replicas(survey: Survey, resource: Node, first: int) -> None:
    """The operator tells torchrun how many pods there are."""
    roles = resource["spec"]["pytorchReplicaSpecs"].fields().values()
    nodes = sum(count(role["replicas"].text) or 1 for role in roles)
    if len(survey.launches) == first:
        survey.launches.append(Launch(resource["kind"].place, each=1))
    for launch in survey.launches[first:]:
        launch.nodes, launch.each = nodes, count(resource["spec"]["nprocPerNode"].text) or launch.each


def _overridden(image: str, overrides: Sequence[Node]) -> str:
    for each in overrides:
        if (name := each["name"].text) and (image == name or image.startswith(f"{name}:")):
            if each["digest"]:
                return f"{name}@{each['digest'].text}"
            return f"{name}:{each['newTag'].text}" if each["newTag"] else image
    return image


def _fenced(pod: _Pod, policies: Sequence[Node]) -> bool:
    chosen = []
    for policy in policies:
        spaces = {each["metadata"]["namespace"].text for each in (policy, pod.resource)} - {""}
        types = [each.text for each in policy["spec"]["policyTypes"]] or ["Ingress"]
        selector = policy["spec"]["podSelector"] or policy["spec"]["endpointSelector"]
        if len(spaces) < 2 and "Ingress" in types and _selects(selector, pod.labels):
            chosen.append(policy)
    # Policies add up, so one open rule lets everyone in.
    return bool(chosen) and not any(_is_open(rule) for policy in chosen for rule in policy["spec"]["ingress"])


def _is_open(rule: Node) -> bool:
    """Whether anyone may connect to every port, or to the store's. Cilium's keys also start with `from`."""
    peers = [peer for key, listed in rule.fields().items() if key.startswith("from") for peer in listed]
    anyone = not peers or any(
        (peer["ipBlock"]["cidr"].text.endswith("/0") and not peer["ipBlock"]["except"])
        or (peer["namespaceSelector"] and not any(each.fields() for each in peer.fields().values()))
        for peer in peers
    )
    ports = {port["port"].text for port in rule["ports"]} or (set() if rule["toPorts"] else {""})
    return anyone and not ports.isdisjoint(("", *rules.STORE_PORTS))


def _selects(selector: Node, labels: dict[str, str]) -> bool:
    terms = [(key, "In", [value.text]) for key, value in selector["matchLabels"].fields().items()]
    for term in selector["matchExpressions"]:
        terms.append((term["key"].text, term["operator"].text, [value.text for value in term["values"]]))
    for key, operator, values in terms:
        held = labels.get(key) in values if operator.endswith("In") else key in labels
        if held == ("Not" in operator) and (key in labels or not any(part in key for part in _ADDED)):
            return False
    return True
