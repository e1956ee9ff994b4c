"""Fills the gallery's template. All text is escaped, and the page may load nothing and run nothing."""

from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import jinja2

from gradward._base.text import plural, printable
from gradward._base.version import __version__
from gradward._data.scanner.findings import Finding
from gradward._data.scanner.previews import Previews, cut
from gradward._data.screening.samples import Kind

if TYPE_CHECKING:
    from gradward._data.scanner.result import Scan

_MOST_OF_A_KIND, _MOST_BACKDOORS, _MOST_MEMBERS, _MOST_WARNINGS = 36, 6, 12, 20
_TITLES = {
    "backdoor": "Backdoored",
    "corrupt": "Corrupt",
    "duplicate": "Duplicates",
    "label": "Likely mislabelled",
    "outlier": "Outliers",
}


def render(scan: "Scan", previews: Previews, kinds: Sequence[Kind], excluded: int, edits: str) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": cut, "name": _name, "plural": plural, "number": "{:,}".format}
    by_kind = {kind: [each for each in scan.findings if each.kind == kind] for kind in scan.kinds}
    planted = {each.sample: each for each in reversed(by_kind.get("backdoor", []))}
    backdoors = scan.backdoors[:_MOST_BACKDOORS]
    grouped = {sample for each in backdoors for sample in each.samples}
    shown = {kind: _shown(found, grouped if kind == "backdoor" else set()) for kind, found in by_kind.items()}
    return environment.from_string(_resource(__package__, "gallery.html")).render(
        style=_resource("gradward._evidence.report.page", "report.css")
        + _resource(__package__, "gallery.css"),
        scan=scan,
        titles=_TITLES,
        counts=scan.counts,
        previews=previews,
        backdoors=[
            (each, [planted[sample] for sample in each.samples if sample in planted][:_MOST_MEMBERS])
            for each in backdoors
        ],
        shown=shown,
        warnings=scan.warnings[:_MOST_WARNINGS],
        edits=edits,
        excluded=excluded,
        excluded_kinds=kinds,
        version=__version__,
    )


def _shown(findings: list[Finding], elsewhere: set[int | str]) -> list[Finding]:
    return [each for each in findings if each.sample not in elsewhere][:_MOST_OF_A_KIND]


def _resource(package: str, name: str) -> str:
    return resources.files(package).joinpath(name).read_text("utf-8")


def _name(sample: int | str) -> str:
    if not isinstance(sample, str):
        return f"Row {sample}"
    return printable(sample if len(sample) <= 100 else f"…{sample[-100:]}")
