"""Keeps a running server's collateral current, since Intel's expires each month."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path

from gradward._base.errors import ConfigError
from gradward._server.attestation.confidential import intel
from gradward._server.attestation.confidential.collateral import Collateral
from gradward._server.attestation.confidential.roots import AMD, NVIDIA
from gradward._server.attestation.messages import SEV_SNP, SGX, TDX
from gradward._server.identity import storage
from gradward._server.identity.identity import format_utc

_NOTICE = timedelta(days=3)


class TrustFiles:
    """The files under one `key` of job.toml. One thread may `refresh` while another reads `collateral`."""

    def __init__(self, key: str, kind: str, paths: Sequence[Path]) -> None:
        self._key, self._kind, self._paths = key, kind, paths
        self._seen, self._fault = self._stamps(), ""
        self.collateral = self._read()

    def refresh(self, now: datetime) -> str:
        """Reread the files if they have changed. Returns what the operator must see to, if anything."""
        if (stamps := self._stamps()) != self._seen:
            try:
                self.collateral, self._fault = self._read(), ""
            except ConfigError as error:
                self._fault = f"{error} Until then the last good files stay in force."
            self._seen = stamps
        if self._fault or (first := self.collateral.first_to_expire()) is None or first[0] - now > _NOTICE:
            return self._fault
        return (
            f"In {self._key}, {first[1]} is good until {format_utc(first[0])}. After that, workers that need "
            "it are refused. Replace the file: the server rereads it."
        )

    def _stamps(self) -> list[storage.Stamp]:
        return [storage.stamp(path) for path in self._paths]

    def _read(self) -> Collateral:
        try:
            found = Collateral.read(self._paths)
            if self._kind in (TDX, SGX):
                intel.library()
                if not any(each.name.startswith(f"{self._kind.upper()} ") for each in found.documents):
                    raise ConfigError(f"No file has Intel's TCB info for {self._kind}. Add the collateral.")
            elif not found.roots_for(maker := AMD if self._kind == SEV_SNP else NVIDIA):
                raise ConfigError(
                    f"No file has a root certificate for {maker}, so no worker could join. Add it."
                )
        except ConfigError as error:
            raise ConfigError(f"{self._key}: {error}") from None
        return found
