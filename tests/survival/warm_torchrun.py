"""torchrun, with ranks that fork from a launcher that has done their imports. That saves each 5 seconds."""

import sys

import torch._dynamo  # noqa: F401
from torch.distributed.run import main

import gradward._protect  # noqa: F401

main(["--start-method=fork", "--run-path", *sys.argv[1:]])
