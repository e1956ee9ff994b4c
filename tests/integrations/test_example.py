"""The language model example runs under torchrun, and gradward itself needs no trainer."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.processes import LOOPBACK, run_processes

SCRIPT = Path(__file__).parents[2] / "examples" / "finetune_language_model.py"


def test_the_model_learns_and_the_bad_rank_is_named(alone, tmp_path):
    def save_model():
        from tests.integrations.hugging_face_jobs import save_tiny_language_model

        save_tiny_language_model(tmp_path / "tiny")

    alone(save_model)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--model=tiny", "--bad-rank=2", "--learning-rate=0.01", "--out=out"]
    with subprocess.Popen(
        [*launcher, "--nproc-per-node=3", str(SCRIPT), *options],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=200)
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its workers
    assert process.returncode == 0, errors
    ((before, after),) = re.findall(r"held-out loss: ([\d.]+) -> ([\d.]+)", output)
    assert float(after) < float(before) - 1
    assert "Named: 2." in output
    assert "Protected: 30 of 30" in output
    assert (tmp_path / "out" / "checkpoint-30" / "gradward.pt").is_file()


def test_protect_imports_no_trainer():
    def loaded(_):
        import gradward

        assert callable(gradward.protect)
        return {"accelerate", "lightning", "pytorch_lightning", "transformers"} & set(sys.modules)

    assert run_processes(1, loaded) == [set()]
