"""Lists the members of a tar file, and does not take damage for its end, as `tarfile` does."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        try:
            header = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            # Blocks of zeros end an archive, and another may follow.
            kind = type(error).__name__
            if kind != "EOFHeaderError" and not (kind == "EmptyHeaderError" and vars(archive).get("ended")):
                raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}") from None
            archive.ended = True
            raise
        archive.ended = False
        return header


def tar_members(file: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member, and the content of a regular file. Raises TarError."""
    with tarfile.open(fileobj=file, mode="r|", tarinfo=_Header, ignore_zeros=True) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            yield member, archive.extractfile(member) if member.isfile() else None
