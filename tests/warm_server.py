"""The server that `tests.processes` forks from imports this."""

from tests.warm import warm_up

warm_up("pytest", "tests.commands", "sklearn.datasets", "gradward._cli", "gradward._demo.agent")
