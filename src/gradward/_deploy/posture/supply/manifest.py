"""Compares the code with its signed manifest."""

from collections.abc import Sequence
from pathlib import Path

from gradward._data.provenance.envelope import RejectedManifest
from gradward._data.provenance.verification import verify_path
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.survey import Survey


def check_manifest(survey: Survey, path: Path, manifest: Path, keys: Sequence[Path]) -> str:
    """What the report says of this check."""
    try:
        result = verify_path(path, manifest, keys)
    except RejectedManifest as error:
        fix = "Get the manifest and the public key again from whoever signs the code."
        survey.add("manifest-mismatch", "high", Place(survey.name_of(manifest.absolute())), str(error), fix)
        return error.status
    changes = result.changes
    found = dict.fromkeys(changes.changed, "It differs from the file that was signed.")
    found |= dict.fromkeys(changes.added, "It is not in the signed manifest.")
    found |= dict.fromkeys(changes.removed, "It was signed, and is missing.")
    found |= {new: f"It was signed as {old}." for old, new in changes.moved}
    found |= {
        name: f"It cannot be compared with the manifest: {why}." for name, why in result.problems.items()
    }
    for name, message in found.items():
        survey.add("manifest-mismatch", "high", Place(name if path.is_dir() else path.name), message)
    survey.notes += result.notes
    return "verified" if result.ok else "differs"
