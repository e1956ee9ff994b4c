"""Runs tpm2-tools, under a file lock that the workers on one machine share."""

import contextlib
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from gradward._base.errors import ConfigError
from gradward._base.text import printable

DEFAULT = "/dev/tpmrm0"
TOOL_SECONDS = 120.0  # A chip can take most of a minute to derive an RSA key.
LOCK_SECONDS = 300.0


class ToolError(ConfigError):
    """A tool ran and failed, which a second try may cure."""


def tcti_of(given: str | None) -> str:
    """Always explicit: left to themselves, the tools go on to try simulators on local ports."""
    tcti = str(given or os.environ.get("TPM2TOOLS_TCTI") or DEFAULT)
    return f"device:{tcti}" if tcti.startswith("/") else tcti


def lock_of(tcti: str) -> Path:
    """Not under TMPDIR, which schedulers set for each task."""
    chip = "chip" if tcti.startswith(("device", "tabrmd")) else hashlib.sha256(os.fsencode(tcti)).hexdigest()
    return Path("/tmp", f"gradward-tpm-turn-{chip[:16]}.lock")


@dataclass(frozen=True)
class Tools:
    """Runs tpm2-tools against one TPM. Their input and output files are in `folder`, by bare names."""

    tcti: str
    folder: Path

    def run(self, tool: str, *arguments: str) -> str:
        command = [f"tpm2_{tool}", f"--tcti={self.tcti}", *arguments]
        try:
            done = subprocess.run(
                command, cwd=self.folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=TOOL_SECONDS
            )
        except OSError as error:
            raise ConfigError(
                f"Attesting with a TPM needs tpm2-tools 5, but {command[0]} cannot be run: {error.strerror}. "
                "Install it, as with `apt install tpm2-tools`."
            ) from None
        except subprocess.TimeoutExpired:
            raise ConfigError(
                f"The TPM at {printable(self.tcti)} did not answer {command[0]} in {TOOL_SECONDS:g} seconds. "
                "Check that no other program holds it."
            ) from None
        if done.returncode:
            raise self._failure(command[0], done.stderr.decode(errors="replace"))
        return done.stdout.decode(errors="replace")

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        (self.folder / name).write_bytes(data)

    def flush(self, *kinds: str) -> None:
        """Without a resource manager, what each tool loads stays in the TPM's three slots."""
        if "tpmrm" not in self.tcti and not self.tcti.startswith("tabrmd"):
            for kind in kinds:
                self.run("flushcontext", f"--{kind}")

    def _failure(self, tool: str, errors: str) -> ConfigError:
        where = printable(self.tcti)
        if "Could not load tcti" in errors:
            return ConfigError(
                f"Cannot reach a TPM at {where}. Check that it is there and that this user may open it "
                "(usually the group tss), or name another with tpm=, --tpm or TPM2TOOLS_TCTI."
            )
        said = [line.removeprefix("ERROR: ") for line in errors.splitlines() if line.startswith("ERROR: ")]
        return ToolError(
            f"{tool} failed on the TPM at {where}: {printable(said[0] if said else errors[-300:])}. "
            "The TPM needs a SHA-256 bank, and no password on its endorsement hierarchy."
        )


@contextlib.contextmanager
def locked_tools(tcti: str) -> Iterator[Tools]:
    with _locked(lock_of(tcti)), tempfile.TemporaryDirectory(prefix="gradward-tpm-") as folder:
        yield Tools(tcti, Path(folder))


def _locked(path: Path) -> contextlib.AbstractContextManager[object]:
    try:
        return filelock.FileLock(path, mode=0o666).acquire(LOCK_SECONDS, 0.02)  # Other users share the TPM.
    except filelock.Timeout:
        raise ConfigError(
            f"The TPM was not free in {LOCK_SECONDS:g} seconds. End the process that holds {path}."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"Cannot open {path}, by which workers take turns at the TPM: {error.strerror}. "
            "Remove it, or make /tmp writable."
        ) from None
