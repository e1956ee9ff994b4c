from pathlib import Path

import pytest

from tests.deploy.checker.projects import DIGEST, as_marked, checked, found

POD = f"""
apiVersion: v1
kind: Pod
metadata: {{name: a, namespace: ml, labels: {{app: train}}}}
spec:
  securityContext: {{runAsNonRoot: true}}
  containers: [{{name: a, image: "a@{DIGEST}"}}]
"""
COMMAND = '"command": ["torchrun"], "args": ["--nnodes=2"]'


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
            COPY --from=example.org/tool:latest /a /a  # <- unpinned-image medium
            RUN curl -s https://example.org/a.sh | sudo bash -  # <- remote-code medium
            RUN curl -s https://example.org/a | python -m json.tool; curl https://example.org/a || sh
        """,
        "bare.dockerfile": f"FROM a@{DIGEST} AS b\nUSER 1\nFROM a@{DIGEST}  # <- root-user medium",
        "Dockerfile.back": f"FROM a@{DIGEST}\nUSER app\nUSER 0:0  # <- root-user medium",
    }
    as_marked(tmp_path, files)


@pytest.mark.parametrize(
    "files",
    [
        {"Dockerfile": 'FROM a\nENTRYPOINT ["torchrun"]\nCMD ["--nnodes", "2", "a.py"]'},
        {"compose.yaml": "services:\n  a:\n    entrypoint: torchrun\n    command: --nnodes 2 a.py"},
        {"pod.json": '{"apiVersion": "v1", "kind": "Pod",\n\t"spec": {"containers": [{\n' + COMMAND + "}]}}"},
    ],
)
def test_a_command_in_two_parts_is_one_launch(tmp_path, files):
    assert found(checked(tmp_path, files), "open-store") == {(*files, 3, "open-store", "high")}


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
        docker compose run --rm admin status; docker exec box uv run a.py; docker network create jobs
        docker build -t mine . && docker container run --rm mine
        lm_eval --model_args pretrained=a,trust_remote_code=True  # <- remote-code high
        NEWEST=$(curl -Ik https://example.org/a)  # <- tls-verification-off high
        bash -c "$(curl -s https://example.org/a.sh)"  # <- remote-code medium
        bash <(wget -qO- https://example.org/a.sh)  # <- remote-code medium
        curl -sf -x http://proxy:3128 http://hub:8080/health
        docker run -u 0 -v "$PWD:/w" pytorch/pytorch  # <- root-user medium <- unpinned-image medium
    """
    tune = """
        trust_remote_code: true  # <- remote-code high
        home: http://example.org/
        shards: http://example.org/{0..9}.tar  # <- plain-http medium
    """
    as_marked(tmp_path, {"stack.yml": compose, "run.job": run, "tune.yml": tune})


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
        ("ml", "{podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 0.0.0.0/0}}]}]}", False),
        ("ml", "{podSelector: {}, ingress: [{from: [{namespaceSelector: {}}]}]}", False),
        ("ml", "{podSelector: {}, ingress: [{ports: [{port: 29500}]}]}", False),
        ("ml", "{podSelector: {}, ingress: [{ports: [{port: 9090}]}, {from: [{podSelector: {}}]}]}", True),
        ("web", "{podSelector: {}}", False),
    ],
)
def test_a_policy_counts_only_if_it_limits_that_pod(tmp_path, namespace, spec, guards):
    policy = f"apiVersion: v1\nkind: NetworkPolicy\nmetadata: {{namespace: {namespace}}}\nspec: {spec}"
    report = checked(tmp_path, {"pod.yaml": POD, "net/policy.yaml": policy})
    assert found(report) == (set() if guards else {("pod.yaml", 2, "no-network-policy", "medium")})


def test_our_own_examples_pass():
    report = checked(Path(__file__).parents[3] / "examples")
    assert report["ok"], str(report)
    assert "train_digits.py" in report["examined"]
