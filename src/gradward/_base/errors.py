"""Every error that gradward raises, sorted by who has to act."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

from gradward._base.text import printable


class GradwardError(Exception):
    """The root of all gradward's errors."""


class ConfigError(GradwardError, ValueError):
    """The caller asked for something that cannot work. The message says what would."""


class ArtefactError(GradwardError, ValueError):
    """A file or a saved state is damaged, or does not belong to this job."""


class QuorumError(GradwardError, RuntimeError):
    """More workers are faulty than the rule tolerates, so no update is safe."""


class WorkerNamedError(GradwardError, RuntimeError):
    """A worker was named, and the guard was told to stop when that happens."""


class RefusedError(GradwardError, RuntimeError):
    """One side of a connection does not accept the other. `reason` is a word for programs to test."""

    def __init__(self, message: str, reason: str = "refused") -> None:
        super().__init__(message)
        self.reason = reason


class WorkerLostError(GradwardError, RuntimeError):
    """The job's ranks can no longer reach each other. `workers` are those that died or hang, if known."""

    def __init__(self, message: str, workers: Iterable[int | str] = ()) -> None:
        super().__init__(message)
        self.workers = tuple(workers)


def unknown_version(what: object, found: object, newest: object) -> ArtefactError:
    """The error for a stored file or state in a format that this release does not read."""
    return ArtefactError(
        f"{what} has format version {printable(found)[:20]}, and this gradward reads up to version {newest}. "
        "Upgrade gradward."
    )


def unknown(kind: str, name: object, choices: Iterable[str]) -> ConfigError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ConfigError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known)}.")


@contextlib.contextmanager
def explaining_os_errors(what: str, fix: str = "", kind: type[GradwardError] = ConfigError) -> Iterator[None]:
    """Turn an OSError into a `kind` that says what failed, the system's reason, and the `fix`."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror}. {fix}".rstrip()) from None
