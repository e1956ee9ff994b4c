"""The passphrase or the PIN that unlocks a CA's key.

It comes from a variable, or from the file that VARIABLE_FILE names. A command line is seen by every user.
"""

import contextlib
import logging
import os
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._base.files import decoded
from gradward._base.text import printable
from gradward._server.identity import keys, storage

PASSPHRASE = "GRADWARD_CA_PASSPHRASE"
_LOG = logging.getLogger("gradward")


def read(variable: str, what: str) -> bytes:
    """A variable's own bytes, or a file's text as UTF-8, without the line end."""
    if (data := _file_of(variable)) is None:
        value = os.fsencode(os.environ.get(variable, ""))
    else:
        try:
            value = decoded(data).rstrip("\r\n").encode()
        except UnicodeDecodeError:
            raise _not_text(variable) from None
        if b"\0" in value:  # UTF-32, or UTF-16 without its byte order mark.
            raise _not_text(variable)
    if not value:
        raise ConfigError(f"{what} is needed. Put it in {variable}, or in a file named by {variable}_FILE.")
    return value


def unlock(file: Path) -> tuple[keys.Key, bytes | None]:
    """The key, and the passphrase that opened it, if it needs one."""
    with contextlib.suppress(keys.EncryptedKeyError):
        return keys.load(file), None
    try:
        passphrase = read(PASSPHRASE, f"The passphrase of {printable(file)}")
        return keys.load(file, passphrase), passphrase
    except ConfigError:
        if (opened := _unlock_lossy(file)) is None:
            raise
        return opened


def _unlock_lossy(file: Path) -> tuple[keys.Key, bytes] | None:
    """The first release read U+FFFD for each byte that is not UTF-8, and stored keys under that reading."""
    with contextlib.suppress(ConfigError, UnicodeError):
        if passphrase := os.fsencode(
            (_file_of(PASSPHRASE) or b"").decode("utf-8-sig", "replace").rstrip("\r\n")
        ):
            key = keys.load(file, passphrase)
            _LOG.warning(
                "gradward: %s is encrypted under a misreading of the file in %s_FILE, with U+FFFD for each "
                "byte that is not UTF-8, so similar passphrases open it too. Give it a new one.",
                printable(file),
                PASSPHRASE,
            )
            return key, passphrase
    return None


def _file_of(variable: str) -> bytes | None:
    file = os.environ.get(f"{variable}_FILE")
    return storage.read(Path(file), fix=f"Check {variable}_FILE.") if file else None


def _not_text(variable: str) -> ConfigError:
    return ConfigError(
        f"{printable(os.environ[f'{variable}_FILE'])}, named by {variable}_FILE, is not UTF-8 text, nor "
        f"UTF-16 with a byte order mark. Save it as UTF-8, or put its exact bytes in {variable} instead."
    )
