"""The server that `tests.processes` forks from imports this."""

from tests.warm import warm_up

_OURS = ("tests.commands", "gradward._cli", "gradward._sim.demo.agent")

warm_up("pytest", "sklearn.datasets", "torch.distributed.checkpoint.state_dict", *_OURS)
