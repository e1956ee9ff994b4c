"""Gives a corpus whose records also have classes the tests of labelled text."""

from collections.abc import Callable, Sequence

from gradward._base.errors import ArtefactError, ConfigError
from gradward._data.readers.language.corpus import Corpus
from gradward._data.scanner.findings import NEED_LABELS
from gradward._data.scanner.result import Scan
from gradward._data.scanner.streaming.report import fits_in_memory
from gradward._data.scanner.streaming.search import Outcome
from gradward._data.screening.samples import Kind


def scan_classes(
    corpus: Corpus, found: Outcome, kinds: Sequence[Kind], run: Callable[[str], Scan]
) -> Scan | None:
    """`run` scans the same rows with a column as their label. `found` is told if it does not run."""
    tests = [kind for kind in kinds if kind in NEED_LABELS]
    if not (corpus.classes and tests):
        return None
    column = corpus.classes.column
    if corpus.classes.is_metadata and not fits_in_memory(corpus, found):
        found.warnings.append(
            f"{column!r} was not taken for a label. To test its classes, name it with --label."
        )
        return None
    try:
        if (labelled := run(column)).samples == found.count:
            return labelled
        cause = "Not all of the data has that column."
    except (ArtefactError, ConfigError) as error:
        cause = str(error)
    cause = f"The classes in {column!r} were not tested. {cause} To do without them, pass --label none."
    found.untested = dict.fromkeys(tests, cause) | found.untested
    return None
