"""The guard behind a Flower app: `strategy = Guarded(strategy)`."""

try:
    import flwr.serverapp.strategy  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gradward.flower needs Flower with its Message API ({error}): pip install 'gradward[flower]'",
        name=error.name,
    ) from error

from gradward._server import Guarded

__all__ = ["Guarded"]
