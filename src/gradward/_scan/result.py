"""A finished scan, and the files that it is saved as."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradward._errors import ArtefactError
from gradward._files import write_atomically
from gradward._intake.exclusions import write_exclusions
from gradward._scan.findings import EXCLUDED, Backdoor, Finding, kinds_in, to_exclude
from gradward._scan.previews import Previews
from gradward._scan.source import Form
from gradward._screening.samples import Kind
from gradward._text import printable

VERSION = 1
FILES = ("scan.json", "exclude.txt", "gallery.html")


@dataclass(frozen=True)
class Scan:
    source: str
    form: Form
    samples: int
    classes: int
    kinds: tuple[Kind, ...]  # Those that were looked for.
    findings: tuple[Finding, ...] = field(repr=False)  # By kind, and then the surest first.
    backdoors: tuple[Backdoor, ...] = field(repr=False)
    read: tuple[str, ...]  # How the data was understood.
    warnings: tuple[str, ...]  # Above all, what could not be tested.
    _previews: Previews = field(repr=False, compare=False)

    @property
    def clean(self) -> bool:
        return all(finding.minor for finding in self.findings)

    @property
    def counts(self) -> dict[Kind, int]:
        found = Counter(finding.kind for finding in self.findings)
        return {kind: found[kind] for kind in self.kinds}

    def exclusions(self, kinds: str | Iterable[str] = EXCLUDED) -> list[int | str]:
        """The samples to leave out of training. Of each set of duplicates, one is not among them."""
        return to_exclude(self.findings, kinds_in(kinds))

    def document(self) -> dict[str, Any]:
        """As in scan.json."""
        return {
            "version": VERSION,
            "source": self.source,
            "form": self.form,
            "samples": self.samples,
            "classes": self.classes,
            "verdict": "clean" if self.clean else "findings",
            "counts": self.counts,
            "read": list(self.read),
            "warnings": list(self.warnings),
            "backdoors": [
                {"label": each.label, "samples": list(each.samples), "tokens": list(each.tokens)}
                for each in self.backdoors
            ],
            "findings": [{**vars(each), "related": list(each.related)} for each in self.findings],
        }

    def save(self, folder: str | os.PathLike[str], exclude: str | Iterable[str] = EXCLUDED) -> None:
        """Write scan.json, exclude.txt and gallery.html, replacing those of an earlier scan."""
        from gradward._scan.gallery import render

        kinds = kinds_in(exclude)
        excluded = self.exclusions(kinds)
        document, listed, gallery = (Path(folder, name) for name in FILES)
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            write_atomically(
                document, (json.dumps(self.document(), indent=2, allow_nan=False) + "\n").encode()
            )
            write_exclusions(listed, excluded, self.source)
            page = render(self, self._previews, kinds, len(excluded))
            write_atomically(gallery, page.encode(errors="backslashreplace"))
        except OSError as error:
            raise ArtefactError(
                f"Could not save the scan in {printable(folder)}: {error.strerror}. Choose another folder."
            ) from None
