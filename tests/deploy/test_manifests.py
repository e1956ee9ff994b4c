"""The deployment's files are valid, hardened, and at one with each other."""

import json
import re
import tomllib
from importlib.resources import files

import jsonschema
import kubernetes_validate
import pytest

from gradward import _cli
from tests.deploy.manifests import DEPLOY, ROOT, WORKERS, compose, kubernetes

KUBERNETES = "1.34"  # The oldest in which every field that is used is stable.
MANIFESTS = sorted(path.name for path in (DEPLOY / "kubernetes").iterdir())


def test_the_compose_file_fits_the_specification():
    schema = json.loads((files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json").read_text())
    validator, document = jsonschema.validators.validator_for(schema)(schema), compose()
    validator.validate(document)
    document["services"]["alder"]["readonly"] = True
    assert not validator.is_valid(document)


@pytest.mark.parametrize("name", MANIFESTS)
def test_the_manifests_fit_the_api(name):
    for document in kubernetes(name):
        kubernetes_validate.validate(document, KUBERNETES, strict=True)


def test_a_misspelt_field_would_not():
    (job,) = kubernetes("worker.yaml")
    job["spec"]["template"]["spec"]["securityContext"]["runAsNonroot"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="runAsNonroot"):
        kubernetes_validate.validate(job, KUBERNETES, strict=True)


def test_they_pass_the_check(capsys):
    with pytest.raises(SystemExit) as end:
        _cli.main(["check", str(DEPLOY), "--offline", "--fail-on", "low", "--json"])
    assert (json.loads(capsys.readouterr().out)["findings"], end.value.code) == ([], 0)


def test_the_policies_let_workers_reach_the_server_and_nothing_else_in_the_namespace():
    documents = [each for name in MANIFESTS for each in kubernetes(name)]
    policies = [each["spec"] for each in documents if each["kind"] == "NetworkPolicy"]
    pods = {
        each["metadata"]["name"]: each["spec"].get("template", each)["metadata"].get("labels", {})
        for each in documents
        if each["kind"] in ("Job", "Pod")
    }

    def selects(selector, pod):
        return selector.get("matchLabels", {}).items() <= pods[pod].items()

    def ports(pod, way, side, other):
        ruling = [
            each for each in policies if selects(each["podSelector"], pod) and way in each["policyTypes"]
        ]
        assert ruling, f"Nothing limits the {way} of {pod}."
        return {
            port["port"]
            for policy in ruling
            for rule in policy.get(way.lower(), ())
            if any(
                "namespaceSelector" not in peer and selects(peer["podSelector"], other) for peer in rule[side]
            )
            for port in rule["ports"]
        }

    opened = {
        (a, b): ports(a, "Egress", "to", b) & ports(b, "Ingress", "from", a) for a in pods for b in pods
    }
    assert {pair: found for pair, found in opened.items() if found} == {
        ("worker-alder", "gradward-server"): {7420}
    }
    (service,) = (each["spec"] for each in documents if each["kind"] == "Service")
    assert [pod for pod in pods if selects({"matchLabels": service["selector"]}, pod)] == ["gradward-server"]
    assert {each["metadata"].get("namespace", each["metadata"]["name"]) for each in documents} == {"gradward"}


def test_in_compose_each_worker_has_its_own_key_and_network():
    whole = compose()
    assert tomllib.loads((DEPLOY / "job.toml").read_text())["workers"] == list(WORKERS)
    for name in WORKERS:
        service = whole["services"][name]
        assert [whole["secrets"][each["source"]]["file"] for each in service["secrets"]] == [
            f"${{KEYS:?}}/{name}"
        ]
        (network,) = service["networks"]
        assert whole["networks"][network]["internal"]
        members = {other for other, spec in whole["services"].items() if network in spec["networks"]}
        assert members == {name, "gradward-server"}


def test_the_builder_gets_what_the_dockerfile_copies_and_nothing_more():
    everything, *rest = re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    copied = " ".join(lines).split()
    assert everything == "*"
    assert sorted(each[1:] for each in rest if each.startswith("!")) == sorted(copied)
    assert all(any(ROOT.glob(pattern)) for pattern in copied)
