"""Checks Kubernetes manifests. Any resource that holds a pod's template counts, such as a PyTorchJob."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradward._deploy.checker.config.container_rules import (
    STORE_PORTS,
    check_capability,
    check_image,
    check_mount,
    check_port,
    report_host_network,
    report_privileged,
    report_root,
)
from gradward._deploy.checker.config.docker import read_command
from gradward._deploy.checker.config.scripts import ShellInterpreter
from gradward._deploy.checker.config.shell import parse_count
from gradward._deploy.checker.config.yaml_nodes import YamlNode
from gradward._deploy.checker.context import UNKNOWN, CheckContext, Launch, in_tests, shortened

_FIX = "Set `runAsNonRoot: true` and a `runAsUser` other than 0 in its securityContext."
# Controllers add labels like these, so a manifest does not show them.
_CONTROLLER_LABELS = (
    "job-name",
    "kubeflow.org/",
    "kubernetes.io/job-",
    "jobset.sigs.k8s.io/",
    "kubernetes.io/pod-",
)


@dataclass(frozen=True)
class _Pod:
    resource: YamlNode
    labels: dict[str, str]
    spec: YamlNode


def read_resources(context: CheckContext, documents: Sequence[YamlNode]) -> None:
    """Check all of a project's resources at once, since a policy or an image's pin may be in another file."""
    resources = [item for each in documents for item in ([*each["items"]] or [each])]
    policies = [
        each
        for each in resources
        if each["kind"].text.endswith("NetworkPolicy") and not in_tests(each.location.file)
    ]
    overrides = [image for each in resources if _is_kustomization(each) for image in each["images"]]
    for resource in resources:
        kind, launches = resource["kind"].text, len(context.launches)
        pods = [pod for pod in _pods(resource) if _read_pod(context, pod, overrides)]
        if kind == "PyTorchJob":
            _read_replicas(context, resource, launches)
        if exposed := [pod for pod in pods if not _has_policy(pod, policies)]:
            name = f"{kind} {exposed[0].resource['metadata']['name'].text}".strip()
            message = (
                f"No network policy limits who can connect to {shortened(name)}: any pod in the cluster can."
            )
            context.add("no-network-policy", "medium", resource["kind"].location, message)
        elif pods and not any(pod.spec["hostNetwork"].is_true for pod in pods):
            context.behind_policy.update(launch.location for launch in context.launches[launches:])
        if kind == "Service" and resource["spec"]["type"].text in ("NodePort", "LoadBalancer"):
            for port in resource["spec"]["ports"]:
                check_port(context, port["targetPort"].text or port["port"].text, port.location)


def _is_kustomization(resource: YamlNode) -> bool:
    return resource["kind"].text == "Kustomization" or "kustomization." in (resource.location.file or "")


def _pods(resource: YamlNode) -> Iterator[_Pod]:
    for node in resource.descendants():
        if any(node["spec"]["containers"]):
            labels = {key: value.text for key, value in node["metadata"]["labels"].fields().items()}
            yield _Pod(resource, labels, node["spec"])


def _read_pod(context: CheckContext, pod: _Pod, overrides: Sequence[YamlNode]) -> bool:
    """Check a pod. Returns False for a patch, which names no image and leaves settings to other files."""
    spec, whole = pod.spec, False
    if spec["hostNetwork"].is_true:
        report_host_network(context, spec["hostNetwork"].location)
    if spec["hostPID"].is_true:
        report_privileged(context, "Sharing the host's processes", spec["hostPID"].location)
    for volume in spec["volumes"]:
        check_mount(context, volume["hostPath"]["path"].text, volume["hostPath"].location)
    for container in (*spec["initContainers"], *spec["containers"], *spec["ephemeralContainers"]):
        own, name = container["securityContext"], shortened(container["name"].text or "The container")
        security = spec["securityContext"].fields() | own.fields()
        user, non_root = (security.get(key, own[key]) for key in ("runAsUser", "runAsNonRoot"))
        if own["privileged"].is_true:
            report_privileged(context, "Privileged mode", own["privileged"].location)
        for capability in own["capabilities"]["add"]:
            check_capability(context, capability.text, capability.location)
        if user.text == "0":
            report_root(context, name, user.location, _FIX)
        if image := container["image"]:
            whole = True
            check_image(context, _overridden(image.text, overrides), image.location)
            if not user and not non_root.is_true:
                report_root(context, name, (non_root or container).location, _FIX, no_user=True)
        for port in container["ports"]:
            if port["hostPort"]:
                check_port(context, f"{port['hostIP'].text}:{port['containerPort'].text}", port.location)
        script = ShellInterpreter(context, spec.location.file or "")
        for variable in container["env"]:
            value = UNKNOWN if variable["valueFrom"] else variable["value"].text
            script.set(variable["name"].text, value, variable["value"].location)
        read_command(script, container["command"], container["args"])
        script.finish()
    return whole


def _read_replicas(context: CheckContext, resource: YamlNode, first: int) -> None:
    """Give a PyTorchJob's launches their size, which the operator passes to torchrun."""
    roles = resource["spec"]["pytorchReplicaSpecs"].fields().values()
    nodes = sum(parse_count(role["replicas"].text) or 1 for role in roles)
    if len(context.launches) == first:
        context.launches.append(Launch(resource["kind"].location, per_node=1))
    for launch in context.launches[first:]:
        launch.nodes, launch.per_node = (
            nodes,
            parse_count(resource["spec"]["nprocPerNode"].text) or launch.per_node,
        )


def _overridden(image: str, overrides: Sequence[YamlNode]) -> str:
    for each in overrides:
        if (name := each["name"].text) and (image == name or image.startswith(f"{name}:")):
            if each["digest"]:
                return f"{name}@{each['digest'].text}"
            return f"{name}:{each['newTag'].text}" if each["newTag"] else image
    return image


def _has_policy(pod: _Pod, policies: Sequence[YamlNode]) -> bool:
    chosen = []
    for policy in policies:
        spaces = {each["metadata"]["namespace"].text for each in (policy, pod.resource)} - {""}
        types = [each.text for each in policy["spec"]["policyTypes"]] or ["Ingress"]
        selector = policy["spec"]["podSelector"] or policy["spec"]["endpointSelector"]
        if len(spaces) < 2 and "Ingress" in types and _selects(selector, pod.labels):
            chosen.append(policy)
    # Policies add up, so one open rule lets everyone in.
    return bool(chosen) and not any(_is_open(rule) for policy in chosen for rule in policy["spec"]["ingress"])


def _is_open(rule: YamlNode) -> bool:
    """Whether anyone may connect to every port, or to the store's. Cilium's keys also start with `from`."""
    peers = [peer for key, listed in rule.fields().items() if key.startswith("from") for peer in listed]
    anyone = not peers or any(
        (peer["ipBlock"]["cidr"].text.endswith("/0") and not peer["ipBlock"]["except"])
        or (peer["namespaceSelector"] and not any(each.fields() for each in peer.fields().values()))
        for peer in peers
    )
    ports = {port["port"].text for port in rule["ports"]} or (set() if rule["toPorts"] else {""})
    return anyone and not ports.isdisjoint(("", *STORE_PORTS))


def _selects(selector: YamlNode, labels: dict[str, str]) -> bool:
    terms = [(key, "In", [value.text]) for key, value in selector["matchLabels"].fields().items()]
    for term in selector["matchExpressions"]:
        terms.append((term["key"].text, term["operator"].text, [value.text for value in term["values"]]))
    for key, operator, values in terms:
        held = labels.get(key) in values if operator.endswith("In") else key in labels
        if held == ("Not" in operator) and (
            key in labels or not any(part in key for part in _CONTROLLER_LABELS)
        ):
            return False
    return True
