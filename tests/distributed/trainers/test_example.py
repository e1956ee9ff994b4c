"""The language model example runs under torchrun, and gradward itself needs no trainer."""

import re
import sys
from pathlib import Path

from tests.commands import warm_torchrun
from tests.processes import run_processes

SCRIPT = Path(__file__).parents[3] / "examples" / "finetune_language_model.py"


def test_the_model_learns_and_the_bad_rank_is_named(alone, launcher, tmp_path):
    def save_model():
        from tests.distributed.trainers.hugging_face_jobs import save_tiny_language_model

        save_tiny_language_model(tmp_path / "tiny")

    alone(save_model)
    options = ["--model=tiny", "--bad-rank=2", "--learning-rate=0.01", "--out=out"]
    output = launcher.submit(
        warm_torchrun, "--nproc-per-node=3", SCRIPT, *options, cwd=tmp_path, CUDA_VISIBLE_DEVICES=""
    ).result(200)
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
