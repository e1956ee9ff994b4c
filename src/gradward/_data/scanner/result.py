"""A finished scan, and the files that it is saved as."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gradward._base.errors import ArtefactError, explaining_os_errors
from gradward._base.files import write_atomically
from gradward._base.text import plural, printable
from gradward._data.exclusions import Contents, ExclusionList, RowOrder
from gradward._data.readers.source import Form
from gradward._data.scanner.findings import (
    EXCLUDED_KINDS,
    Backdoor,
    Finding,
    parse_kinds,
    save_exclusions,
    to_exclude,
)
from gradward._data.scanner.gallery import Previews, render_gallery
from gradward._data.screening.samples import Kind

VERSION = 3  # A scan of other than language data lacks what version 3 added, and is written as version 2.
_LANGUAGE_KEYS = ("file", "trigger", "payload")
SCAN_FILES = ("scan.json", "exclude.txt", "gallery.html")


@dataclass(frozen=True)
class Scan:
    """The result of `scan`: the findings, the verdict, and how the data was read."""

    source: str
    form: Form
    samples: int
    classes: int
    kinds: tuple[Kind, ...]  # Those that were asked for.
    findings: tuple[Finding, ...] = field(repr=False)  # By kind, and then the surest first.
    backdoors: tuple[Backdoor, ...] = field(repr=False)
    read: tuple[str, ...]  # How the data was understood.
    warnings: tuple[str, ...]
    untested: Mapping[Kind, str]  # Why a test that was asked for did not run, or not on all of the data.
    _order: RowOrder | None = field(repr=False, compare=False)  # None where samples have paths.
    _previews: Previews = field(repr=False, compare=False)
    _contents: Contents | None = field(default=None, repr=False, compare=False)  # Only of language data.

    @property
    def verdict(self) -> Literal["clean", "findings", "untested"]:
        if not all(finding.minor for finding in self.findings):
            return "findings"
        return "untested" if self.untested else "clean"

    @property
    def clean(self) -> bool:
        return self.verdict == "clean"

    @property
    def counts(self) -> dict[Kind, int]:
        """The number of findings by kind. A count of 0 is given only by a test that ran in full."""
        found = Counter(finding.kind for finding in self.findings)
        return {kind: found[kind] for kind in self.kinds if found[kind] or kind not in self.untested}

    def exclusions(self, kinds: str | Iterable[str] = EXCLUDED_KINDS) -> list[int | str]:
        """The samples to leave out of training. Of each set of duplicates, one is not among them.

        CheckedDataset can tell from this list whether a dataset's rows are in the order that was scanned.
        """
        return self._exclusions(kinds)

    def _exclusions(self, kinds: str | Iterable[str]) -> ExclusionList:
        samples = to_exclude(self.findings, parse_kinds(kinds))
        return ExclusionList(samples, self._order, self._contents and self._contents.of(samples))

    def document(self) -> dict[str, Any]:
        """The content of scan.json."""
        omitted = () if self._contents else _LANGUAGE_KEYS

        def stored(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in fields.items() if key not in omitted}

        return {
            "version": VERSION if self._contents else 2,
            "source": self.source,
            "form": self.form,
            "samples": self.samples,
            "classes": self.classes,
            "verdict": self.verdict,
            "counts": self.counts,
            "untested": dict(self.untested),
            "read": list(self.read),
            "warnings": list(self.warnings),
            "backdoors": [
                stored(
                    {
                        "label": each.label,
                        "samples": list(each.samples),
                        "tokens": list(each.tokens),
                        "payload": each.payload,
                    }
                )
                for each in self.backdoors
            ],
            "findings": [stored({**vars(each), "related": list(each.related)}) for each in self.findings],
        }

    def save(self, folder: str | os.PathLike[str], exclude: str | Iterable[str] = EXCLUDED_KINDS) -> str:
        """Write scan.json, exclude.txt and gallery.html, and return a sentence that says so.

        Edits to an earlier scan's exclude.txt are kept.
        """

        kinds = parse_kinds(exclude)
        document, listed, gallery = (Path(folder, name) for name in SCAN_FILES)
        failure = f"Could not save the scan in {printable(folder)}"
        with explaining_os_errors(failure, "Choose another folder.", ArtefactError):
            Path(folder).mkdir(parents=True, exist_ok=True)
            count, edits = save_exclusions(listed, self._exclusions(kinds), self.source, document)
            summary = self.document()
            write_atomically(document, (json.dumps(summary, indent=2, allow_nan=False) + "\n").encode())
            page = render_gallery(summary, self.findings, self.backdoors, self._previews, kinds, count, edits)
            write_atomically(gallery, page.encode(errors="backslashreplace"))
        saved = f"Saved scan.json, gallery.html and exclude.txt ({plural(count, 'sample')})"
        return f"{saved} in {printable(folder)}. {edits}".rstrip()
