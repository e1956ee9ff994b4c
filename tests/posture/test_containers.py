from pathlib import Path

import pytest

from tests.posture.projects import DIGEST, as_marked, checked, found

POD = f"""
apiVersion: v1
kind: Pod
metadata: {{name: a, namespace: ml, labels: {{app: train}}}}
spec:
  securityContext: {{runAsNonRoot: true}}
  containers: [{{name: a, image: "a@{DIGEST}"}}]
"""


def test_dockerfiles_are_judged_by_their_last_stage(tmp_path):
    files = {
        "Dockerfile": """
            ARG BASE=python
            FROM --platform=linux/amd64 $BASE AS build  # <- unpinned-image medium
            USER root
            RUN --mount=type=cache,target=/c apt-get update && \\
                # a comment inside
                curl -O https://example.org/a
            ADD http://example.org/data.tar /data/  # <- plain-http medium
            RUN <<END
            USER 0
            END
            from registry.example.org:5000/base:1.2 as safe  # <- unpinned-image low
            user 1000
            FROM safe
            ENV GRADWARD_MODE off  # <- guard-off high
        """,
        "bare.dockerfile": f"FROM a@{DIGEST} AS b\nUSER 1\nFROM a@{DIGEST}  # <- root-user medium",
        "Dockerfile.back": f"FROM a@{DIGEST}\nUSER app\nUSER 0:0  # <- root-user medium",
    }
    as_marked(tmp_path, files)


def test_compose_with_anchors_and_docker_run(tmp_path):
    compose = f"""
        x-common: &common
          privileged: true  # <- privileged high
          user: "1000"
        services:
          one:
            <<: *common
            image: ${{IMAGE:-trainer:latest}}  # <- unpinned-image medium
            network_mode: host  # <- host-network high
            environment: [GRADWARD_MODE=off]  # <- guard-off high
          two:  # <- root-user medium
            image: a@{DIGEST}
            privileged: false
            cap_add: [IPC_LOCK]
            ports:
              - 127.0.0.1:29500:29500
              - 29500:29500  # <- open-store high
            volumes: ["/var/run/docker.sock:/s"]  # <- privileged high
          built:
            <<: *common
            privileged: false
            build: .
            image: mine
    """
    run = f"""
        docker run --rm --gpus all --privileged a@{DIGEST}  # <- privileged high
        docker run -it --net=host a@{DIGEST} python a.py --user root  # <- host-network high
        curl -sf -x http://proxy:3128 http://hub:8080/health
        docker run -u 0 -v "$PWD:/w" pytorch/pytorch  # <- root-user medium <- unpinned-image medium
    """
    as_marked(
        tmp_path,
        {"stack.yml": compose, "run.sh": run, "tune.yml": "trust_remote_code: true # <- remote-code high"},
    )


def test_pods_are_found_in_any_resource(tmp_path):
    manifest = f"""
        apiVersion: v1
        kind: ConfigMap
        data: {{note: "privileged: true"}}
        ---
        ---
        apiVersion: kubeflow.org/v1
        kind: PyTorchJob  # <- no-network-policy medium
        spec:
          pytorchReplicaSpecs:
            Worker:
              replicas: 3
              template:
                spec:
                  hostNetwork: true  # <- host-network high
                  securityContext: {{runAsUser: 1000}}
                  initContainers:
                    - image: busybox  # <- unpinned-image medium
                      securityContext:
                        runAsUser: 0  # <- root-user medium
                        privileged: true  # <- privileged high
                      command: [sh, -c]
                      args:
                        - |
                          cd /data
                          wget http://example.org/a.tar  # <- plain-http medium
                  containers:
                    - image: a@{DIGEST}
                      args: [--nproc-per-node, "2", a.py]
                      command: [torchrun]  # <- open-store high <- plaintext-channel medium
        ---
        apiVersion: v1
        kind: List
        items:
          - kind: Pod  # <- no-network-policy medium
            spec:
              containers:
                - image: pinned-elsewhere  # <- root-user medium
    """
    kustomization = f"images: [{{name: pinned-elsewhere, digest: '{DIGEST}'}}]"
    report = as_marked(tmp_path, {"job.yaml": manifest, "kustomization.yaml": kustomization})
    assert report["topologies"]["workers"] == 6


@pytest.mark.parametrize(
    ("namespace", "spec", "guards"),
    [
        ("ml", "{podSelector: {}}", True),
        ("ml", "{podSelector: {matchExpressions: [{key: app, operator: In, values: [train]}]}}", True),
        ("ml", "{podSelector: {matchExpressions: [{key: app, operator: DoesNotExist}]}}", False),
        ("ml", "{podSelector: {matchLabels: {app: web}}}", False),
        ("ml", "{podSelector: {}, policyTypes: [Egress]}", False),
        ("ml", "{podSelector: {}, ingress: [{}]}", False),
        ("web", "{podSelector: {}}", False),
    ],
)
def test_a_policy_counts_only_if_it_limits_that_pod(tmp_path, namespace, spec, guards):
    policy = f"apiVersion: v1\nkind: NetworkPolicy\nmetadata: {{namespace: {namespace}}}\nspec: {spec}"
    report = checked(tmp_path, {"pod.yaml": POD, "net/policy.yaml": policy})
    assert found(report) == (set() if guards else {("pod.yaml", 2, "no-network-policy", "medium")})


def test_our_own_examples_pass():
    report = checked(Path(__file__).parents[2] / "examples")
    assert report["ok"], str(report)
    assert "train_digits.py" in report["examined"]
