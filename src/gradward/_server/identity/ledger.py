"""What a CA has issued: a small file for each name, which does not grow with renewals."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gradward._base.errors import ArtefactError, RefusedError
from gradward._base.text import printable
from gradward._server.identity import storage
from gradward._server.identity.identity import Identity
from gradward._server.identity.revocations import origin_serial

# Our own check needs only the first serial. These are listed too, for other tools that read the CRL.
RECENT = 16


@dataclass(frozen=True)
class IssuedKey:
    """One certified key of one name, with its newest certificate, which stands for all before it."""

    certificate: bytes
    lifetime: timedelta
    recent: tuple[int, ...]
    renewals: int = 0
    revoked: datetime | None = None

    @property
    def identity(self) -> Identity:
        return Identity.of(self.certificate)

    @property
    def origin(self) -> int:
        return origin_serial(self.recent[-1])

    def status(self, now: datetime | None = None) -> str:
        """One of "valid", "revoked", "expired" and "not_yet_valid"."""
        if self.revoked:
            return "revoked"
        try:
            self.identity.check_dates(now)
        except RefusedError as error:
            return error.reason
        return "valid"


class Ledger:
    """The record of the certificates that a CA has issued.

    Whoever writes holds the CA's lock. Readers need none, since files are replaced whole.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, name: str) -> list[IssuedKey]:
        """Oldest first. Names that differ only in case share a file, as they would on some file systems."""
        file = self._folder / f"{name.lower()}.json"
        return self._read(file) if file.exists() else []

    def __iter__(self) -> Iterator[IssuedKey]:
        for file in sorted(self._folder.glob("[!.]*.json")):
            yield from self._read(file)

    def store(self, name: str, entries: Sequence[IssuedKey]) -> None:
        document = [
            {
                "certificate": each.certificate.decode(),
                "lifetime_seconds": each.lifetime.total_seconds(),
                "recent_serials": [f"{serial:x}" for serial in each.recent],
                "renewals": each.renewals,
                "revoked": each.revoked and each.revoked.astimezone(UTC).isoformat(),
            }
            for each in entries
        ]
        storage.write_files(
            self._folder, {f"{name.lower()}.json": json.dumps(document, indent=1).encode() + b"\n"}
        )

    def _read(self, file: Path) -> list[IssuedKey]:
        data = storage.read(file, limit=64 * storage.MIB)
        try:
            entries = [
                IssuedKey(
                    certificate=each["certificate"].encode(),
                    lifetime=timedelta(seconds=each["lifetime_seconds"]),
                    recent=tuple(int(serial, 16) for serial in each["recent_serials"]),
                    renewals=int(each["renewals"]),
                    revoked=None if each["revoked"] is None else datetime.fromisoformat(each["revoked"]),
                )
                for each in json.loads(data)
            ]
            if entries and all(each.identity.serial == each.recent[-1] for each in entries):
                return entries
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
            pass
        raise ArtefactError(f"The CA's record {printable(file)} is damaged. Restore it from a backup.")
