from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from gradward._base.signing import write_pair
from gradward._cli import main
from gradward._deploy.checker import network
from gradward._server.identity.keys import generate_key
from tests.deploy.checker.projects import as_marked, checked, found, protected, skipped
from tests.processes import CONTEXT

TWO_HOSTS = "torchrun --nnodes 2 --nproc-per-node 4 train.py"
TLS = """
export GLOO_DEVICE_TRANSPORT=TCP_TLS GLOO_DEVICE_TRANSPORT_TCP_TLS_CA_FILE=ca.pem
export GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY=key.pem GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT=cert.pem
"""
ASK_GLOO = """
import os, torch.distributed
os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
try:
    torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")
except RuntimeError as error:
    os._exit(10 if "unsupported gloo device" in str(error) else 11)
os._exit(11)
"""


def channels(report):
    rows = [row for row in report["channels"] if row["used"]]
    assert all(row["encrypted"] == row["authenticated"] == row["integrity_checked"] for row in rows)
    return {row["channel"]: row["encrypted"] for row in rows}


@pytest.mark.parametrize(
    ("script", "workers", "spread"),
    [
        ("torchrun --standalone --nproc_per_node=3 train.py --nnodes 5", 3, False),
        ('N=${N:-"6"}\npython -m torch.distributed.run \\\n  --nproc_per_node=$N train.py', 6, False),
        ('ARGS="--nnodes 3\n  --nproc-per-node 2"\ntorchrun $ARGS train.py', 6, True),
        (
            'ARGS=(\n  --nnodes 3 # it\'s few\n  --nproc-per-node 4\n)\ntorchrun "${ARGS[@]}" train.py',
            12,
            True,
        ),
        ("#SBATCH -N4\nsrun torchrun --nnodes $SLURM_NNODES --nproc-per-node 2 train.py", 8, True),
        ("#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=5\nsrun python train.py", 10, True),
        (f"cat<<END\nit's\nEND\n{TWO_HOSTS}", 8, True),
        (f"cat <<\\END\nit's\nEND\nread a <<<b\n{TWO_HOSTS}", 8, True),
        (f"echo $'it\\'s'\n{TWO_HOSTS}", 8, True),
        ("srun -N2 -n6 python train.py", 6, True),
        ("#SBATCH --nodes 2\nexport MASTER_ADDR=$(hostname) WORLD_SIZE=4\nsrun ./worker", 4, True),
        ("mpirun -np 3 poetry run python train.py", 3, False),
        ('srun bash -c "torchrun --nnodes=2:4 --nproc-per-node=2 train.py"', 4, True),
        ("accelerate launch --num_machines 2 --num_processes 16 train.py", 16, True),
        ("mpirun -np 7 --hostfile hosts python train.py", 7, True),
        ("export MASTER_ADDR=10.0.0.1 WORLD_SIZE=5\npython train.py", 5, True),
        (
            f"# {TWO_HOSTS}\necho {TWO_HOSTS}\ncat <<END\nit's {TWO_HOSTS}\nEND\npip install deepspeed==1",
            8,
            False,
        ),
    ],
)
def test_launches_are_read_however_they_are_written(tmp_path, script, workers, spread):
    report = checked(tmp_path, {"train.py": protected(), "run.sh": script.encode()})
    assert report["topologies"]["workers"] == workers
    failing = {each["id"] for each in report["findings"] if each["severity"] != "low"}
    assert failing == ({"open-store", "plaintext-channel"} if spread else set())


@pytest.mark.parametrize(
    ("backend", "before", "expected"),
    [
        ("mpi", "", {"MPI": False}),
        ("nccl", "", {"NCCL over TCP": False, "NCCL over RDMA": False}),
        ("nccl", "NCCL_SOCKET_IFNAME=wg0 ", {"NCCL over TCP": True, "NCCL over RDMA": False}),
        ("nccl", "NCCL_SOCKET_IFNAME=wg0 NCCL_IB_DISABLE=1 ", {"NCCL over TCP": True}),
        ("nccl", "NCCL_SOCKET_IFNAME=wg0,eth0 NCCL_NET=Socket ", {"NCCL over TCP": False}),
        ("gloo", "GLOO_SOCKET_IFNAME=wg0 true\n", {"Gloo": False}),
        ("gloo", '. "$(dirname "$0")/tunnel.env"\npoetry run ', {"Gloo": True}),
    ],
)
def test_a_channel_is_safe_only_where_that_launch_makes_it_so(tmp_path, backend, before, expected):
    files = {
        "train.py": protected(backend),
        "run.sh": before + TWO_HOSTS,
        "tunnel.env": "GLOO_SOCKET_IFNAME=wg0",
    }
    report = checked(tmp_path, files)
    assert channels(report) == expected
    assert bool(found(report, "plaintext-channel")) != all(expected.values())


@pytest.mark.parametrize("source", ["source mesh/a/gradward.env", "source <(sudo cat /nowhere/gradward.env)"])
def test_a_job_in_the_generated_tunnel_passes_unless_its_port_is_left_open(tmp_path, source):
    (tmp_path / "hosts").write_text("a 192.0.2.1\nb 192.0.2.2\n")
    with pytest.raises(SystemExit, match="0"):
        main(["wireguard", str(tmp_path / "hosts"), "--out", str(tmp_path / "mesh")])
    for flag, ok in ("", True), ("--master-port 12355", False):
        script = f"{source}\ntorchrun --nproc-per-node 4 {flag} train.py"
        report = checked(tmp_path, {"train.py": protected("cuda:nccl,cpu:gloo"), "run.sh": script})
        assert channels(report) == {"NCCL over TCP": True, "Gloo": True}
        assert report["ok"] == ok


def test_the_probe_agrees_with_what_the_installed_gloo_does():
    process = CONTEXT.Process(target=exec, args=(ASK_GLOO, {}))
    process.start()
    process.join(120)
    assert process.exitcode == 10 + network.gloo_has_tls()


@pytest.mark.parametrize("built", [True, False])
def test_gloos_tls_counts_only_in_a_torch_that_has_it(tmp_path, monkeypatch, built):
    library = tmp_path / "library.so"
    library.write_bytes(bytes(2**20 - 9) + b"GLOO_DEVICE_TRANSPORT" + b"_TCP_TLS_PKEY" * built)
    monkeypatch.setattr(network, "gloo_has_tls", lambda: network.built_with_tls(library))
    report = checked(tmp_path, {"train.py": protected(), "run.sh": TLS + TWO_HOSTS})
    assert channels(report) == {"Gloo": built}
    assert ("built without" in str(report["findings"])) != built
    assert found(report, "open-store") == {("run.sh", 3, "open-store", "high")}


def test_variables_count_in_env_files_and_in_the_environment(tmp_path):
    files = {
        "train.py": protected(),
        "job.env": """
            # GRADWARD_MODE=off
            NOTE=it's fine
            export GRADWARD_MODE = "Watch"  # <- guard-off high
            HF_ENDPOINT=http://mirror.example.org  # <- plain-http medium
            TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=0
        """,
    }
    as_marked(tmp_path, files, "guard-off", "plain-http", "torch-load", "not-examined")
    variables = {"GRADWARD_MODE": "off", "MASTER_ADDR": "10.0.0.1", "WORLD_SIZE": "6", "TOKEN": "hunter2"}
    report = checked(tmp_path / "train.py", environment=variables)
    assert found(report) == {
        (None, None, "guard-off", "high"),
        ("train.py", 2, "open-store", "high"),
        ("train.py", 2, "plaintext-channel", "medium"),
    }
    assert report["topologies"]["workers"] == 6


def test_stores_are_judged_by_who_can_reach_them(tmp_path):
    for name, mode in ("all", 0o1777), ("team", 0o770), ("mine", 0o700):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(mode)
    script = f"""
        from torch.distributed import FileStore, init_process_group as start
        start("gloo", init_method="file://{tmp_path}/all/store")  # <- writable-store high
        start("gloo", init_method="file://{tmp_path}/all/not/yet/made")  # <- writable-store high
        FileStore("{tmp_path}/team/store", 2)  # <- writable-store medium
        start("gloo", init_method="file://{tmp_path}/mine/store")
        start("gloo", init_method="file://{tmp_path}/elsewhere/store")
        start("gloo", "tcp://0.0.0.0:23456")  # <- open-store high
    """
    report = as_marked(tmp_path, {"a.py": script}, "writable-store", "open-store")
    assert "not on this machine" in skipped(report)


def test_private_keys_are_known_by_content_and_judged_by_mode(tmp_path):
    for name, mode in ("own", 0o600), ("team.key", 0o640), ("all.pem", 0o644):
        write_pair(tmp_path / name)
        (tmp_path / name).chmod(mode)
    write_pair(tmp_path / "bare")
    (tmp_path / "bare").chmod(0o666)
    (tmp_path / "public.pem").write_bytes((tmp_path / "own.pub").read_bytes())
    assert {(file, line, severity) for file, line, _, severity in found(checked(tmp_path))} == {
        ("team.key", 1, "medium"),
        ("all.pem", 1, "high"),
        ("bare", 1, "high"),
    }


@pytest.mark.parametrize(
    ("subject", "start", "end", "severity"),
    [
        ("CN=a", -300, -1, "high"),
        ("CN=a", -300, 20, "medium"),
        ("CN=a", -1, 5, "medium"),
        ("CN=a", 2, 300, "medium"),
        ("CN=a", -300, 60, None),
        ("CN=a,OU=gradward:worker", -1, 6, None),
        ("CN=a,OU=gradward:worker", -5, 2, "medium"),
    ],
)
def test_certificates_near_expiry_wherever_the_settings_keep_them(tmp_path, subject, start, end, severity):
    key, name, now = generate_key(), x509.Name.from_rfc4514_string(subject), datetime.now(UTC)
    dates = now + timedelta(start), now + timedelta(end)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, hashes.SHA256())
    files = {
        "hub/cert.pem": certificate.public_bytes(Encoding.PEM),
        "job/job.toml": 'model = "a:b"\nworkers = 4\n[tls]\ncredentials = "../hub"',
    }
    checked(tmp_path, files)
    assert [each["severity"] for each in checked(tmp_path / "job")["findings"]] == [severity] * bool(severity)
