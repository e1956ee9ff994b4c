"""Where a guard's events are to go, checked once at the start."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError
from gradward._base.signing import Signer
from gradward._evidence.live import Listener, check_listeners

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Outputs:
    run_dir: Path | None = None
    heads_dir: Path | None = None
    signer: Signer | None = None
    listeners: tuple[Listener, ...] = ()

    def __bool__(self) -> bool:
        return self.run_dir is not None or bool(self.listeners)

    @property
    def run_name(self) -> str | None:
        return None if self.run_dir is None else self.run_dir.name

    @property
    def key(self) -> str:
        return "" if self.signer is None else self.signer.public


def check_outputs(run_dir: object, audit_key: object, heads_dir: object, on_event: Any) -> Outputs:
    listeners = check_listeners(on_event)
    if run_dir is None:
        if audit_key is not None or heads_dir is not None:
            raise ConfigError("audit_key and heads_dir are for the audit log, which needs run_dir too.")
        return Outputs(listeners=listeners)
    folder = check_path("run_dir", run_dir)
    heads = None if heads_dir is None else check_path("heads_dir", heads_dir)
    if heads == folder:
        raise ConfigError(
            "heads_dir is for a copy that an intruder cannot reach. Choose another than run_dir."
        )
    try:
        signer = Signer.fresh() if audit_key is None else Signer.load(check_path("audit_key", audit_key))
    except ArtefactError as error:
        raise ConfigError(str(error)) from error
    return Outputs(folder, heads, signer, listeners)


def check_path(name: str, value: object) -> Path:
    """An absolute path, which a later change of directory does not move."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{name} must be a path, not {value!r}.")
    if "://" in text:
        raise ConfigError(f"{name} must be a path on a mounted file system, not a URL.")
    return Path(os.path.abspath(os.path.expanduser(text)))
