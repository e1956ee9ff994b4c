"""Downloads in shell commands."""

import re
from itertools import pairwise

from gradward._deploy.posture.addresses import check_download, is_plain_data
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.flags import Flags
from gradward._deploy.posture.launch.shell import Command
from gradward._deploy.posture.survey import Survey

_PROBE = re.compile(r"/(healthz?|ready|readyz|livez|ping|metrics)/?$")
_START = r"(sudo (-\S+ )*)?(\w+=\S* )*(\S*/)?"
_FETCHES = re.compile(rf"{_START}(curl|wget) ")
_RUNS_INPUT = re.compile(rf"{_START}((ba|z)?sh( -.*)?|python[\d.]*( -( .*)?)?)")
_RUNS_NEXT = re.compile(rf"{_START}((ba|z)?sh|source) <")  # The `(` that follows ends the command.
_RUNS_OUTPUT = re.compile(rf'{_START}((ba|z)?sh -c|eval) "?\$\((curl|wget) ')
_SUBSTITUTED = re.compile(r"\$\(((?:curl|wget) [^()]*+)\)")
_LONGEST = 200


def executed(before: Command | None, command: Command) -> Command | None:
    """Which of the two is a download that is run as a script, if either is."""
    first, second = (" ".join(each.words)[:_LONGEST] if each else "" for each in (before, command))
    if _RUNS_OUTPUT.match(second) or (_RUNS_NEXT.fullmatch(first) and _FETCHES.match(second)):
        return command
    return (
        before
        if before and before.piped and _FETCHES.match(first) and _RUNS_INPUT.fullmatch(second)
        else None
    )


def runs_download(survey: Survey, place: Place) -> None:
    message, fix = "This runs whatever script is downloaded.", "Save it, and check its SHA-256 first."
    survey.add("remote-code", "medium", place, message, fix)


def substituted(command: Command) -> list[str]:
    """The downloads within `$(...)`."""
    return [inner for word in command.words if word[0] != "'" for inner in _SUBSTITUTED.findall(word)]


def check(survey: Survey, words: list[str], names: set[str], flags: Flags, place: Place) -> None:
    if not names.isdisjoint(("curl", "wget", "aria2c", "git")):
        for before, word in pairwise(words):
            if before != "-x" and "proxy" not in before and not _PROBE.search(word):
                check_download(survey, word, place)
    else:
        for name, value in flags.pairs:
            if re.search(r"data|model|weights|checkpoint|shards", name) or is_plain_data(value):
                check_download(survey, value, place)
    short = "curl" in names and any(re.fullmatch(r"-[fsSLOvJIiq#]*k[a-zA-Z]*", word) for word in words)
    long = ("curl" in names and flags.has("--insecure")) or flags.has(
        "--no-check-certificate", "--no-verify-ssl"
    )
    if short or long or "http.sslverify=false" in " ".join(words).lower().replace("sslverify ", "sslverify="):
        survey.add("tls-verification-off", "high", place, "This download accepts any server's certificate.")
