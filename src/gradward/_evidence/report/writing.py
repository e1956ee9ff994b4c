"""From a run folder to report.html."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradward._base.errors import ArtefactError, ConfigError, explaining_os_errors
from gradward._base.files import write_atomically
from gradward._evidence.audit.results import Verification
from gradward._evidence.report import answers
from gradward._evidence.report.advice import advice
from gradward._evidence.report.answers import Answer
from gradward._evidence.report.attestations import attestations, describe_attestations
from gradward._evidence.report.findings import Findings
from gradward._evidence.report.history import read_history
from gradward._evidence.report.page.rendering import render
from gradward._evidence.report.values import FormerWorker, text
from gradward._evidence.report.worker_totals import describe_left_out, privacy_spent

QUESTIONS = {
    "attacked": ("Was the run attacked?", answers.attacked),
    "by_whom": ("Which workers?", answers.by_whom),
    "since_when": ("Since when?", answers.since_when),
    "hurt": ("Was the model hurt?", answers.hurt),
}


@dataclass(frozen=True)
class Report:
    """A written report: its path, its answers and advice, and the findings behind them."""

    path: Path
    answers: dict[str, Answer]
    advice: list[str]
    found: Findings

    @property
    def verification(self) -> Verification:
        return self.found.history.verification

    @property
    def asked(self) -> list[tuple[str, str, Answer]]:
        return [(key, QUESTIONS[key][0], answer) for key, answer in self.answers.items()]

    @property
    def left_out(self) -> str:
        return describe_left_out(self.found.left_out, self.found.steps)

    @property
    def attestation(self) -> str:
        return describe_attestations(attestations(self.found.history))

    def document(self) -> dict[str, Any]:
        unpardoned = dict.fromkeys(incident.who for incident in self.found.unpardoned)
        privacy = [
            {**one.claim._asdict(), "step": one.step, "reset": one.reset}
            for one in privacy_spent(self.found.history)
        ]
        attested = [each.document() for each in attestations(self.found.history)]
        return {
            "report": text(str(self.path), 4096),
            "answers": {key: {"short": one.short, "detail": one.detail} for key, one in self.answers.items()},
            "advice": self.advice,
            "named": [who for who in unpardoned if not isinstance(who, FormerWorker)],
            "left_out": [
                {"worker": one.who, "steps": one.steps}
                for one in self.found.left_out
                if not isinstance(one.who, FormerWorker)
            ],
            "unchecked": [spot.reason for spot in self.found.blind_spots],
            "verdicts": [
                {
                    **dataclasses.asdict(one.verdict),
                    "attempt": one.segment.attempt.number,
                    "fate": "pardoned" if one.pardon else one.fate,
                }
                for one in self.found.incidents
            ],
            **({"privacy": privacy} if privacy else {}),
            **({"attestation": attested} if attested else {}),
            "verification": self.verification.document(),
        }


def write_report(
    folder: Path,
    out: Path | None = None,
    keys: Iterable[Path] = (),
    heads: Iterable[Path] = (),
    allow_missing: bool = False,
) -> Report:
    """Shows only records that verify. Each step adds about a byte to the memory that it takes."""
    path = destination(folder, out)
    found = Findings.of(read_history(folder, keys, heads, allow_missing))
    given = {key: answers.qualified(ask(found), found) for key, (_, ask) in QUESTIONS.items()}
    report = Report(path, given, advice(found), found)
    page = render(found, report.asked, report.left_out, report.advice)
    fix = "Choose another place with --out FILE.html."
    with explaining_os_errors(f"Could not save {text(str(path))}", fix, ArtefactError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode(errors="backslashreplace"))
    return report


def destination(folder: Path, out: Path | None) -> Path:
    if out is None:
        return folder / "report.html"
    if os.path.isdir(out) or not (out.suffix or os.path.lexists(out)):
        return out / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):  # So that a slip cannot overwrite a log or a key.
        raise ConfigError(f"--out must be a folder, or a file that ends in .html, not {text(str(out))}.")
    if not os.path.isdir(out.parent):
        raise ConfigError(f"There is no folder {text(str(out.parent))}. Make it, or choose another --out.")
    return out
