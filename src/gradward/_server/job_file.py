"""The keys and types of `job.toml`. Every error names the key, the cause and the fix."""

import math
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo

from gradward._base.errors import ConfigError, unknown
from gradward._base.files import decoded, read_typed
from gradward._base.options import parse_seconds
from gradward._base.text import printable
from gradward._server.identity.identity import LONGEST_NAME

VERSION = 1
_HUGE = 1e300
_SECONDS = 'seconds above 0, such as 30, "2m" or "1h30m"'
_HINTS = (
    (r"[\u201c\u201d\u2018\u2019]", 'Use straight quotes, "like these".'),
    (r"[\u00a0\u200b]", "It has a space that is not an ordinary one. Type the line again."),
    (r'"[^"]*\\', "In a path, use forward slashes or 'single quotes'."),
    (r"=\s*(True|False|TRUE|FALSE|yes|no)\b", "Write true or false, in lower case."),
    (r"=\s*\d+,\d+\s*$", "Write numbers with a decimal point, and without commas."),
    (r"^\s*[\w.]+\s*:", "Write key = value."),
    (r"^\s*(;|//)", "A comment starts with #."),
    (r"=\s*[^\s\"'\[{]", 'Text needs quotes, as in key = "value".'),
)


class _DetailedError(ValueError):
    """A fault that the key's description would not explain. The message continues after the key."""


def resolve_path(folder: Path, text: str) -> Path:
    """A relative path starts from `folder`, which is the one that holds the file."""
    return Path(os.path.abspath(folder / os.path.expanduser(text.strip())))


def _stripped(text: str) -> str:
    if not text.strip():
        raise ValueError("blank")
    return text.strip()


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or "\0" in value or info.context is None:
        raise ValueError("not a path")
    return resolve_path(info.context["folder"], _stripped(value))


def _factory(text: str) -> str:
    if not all(text.rpartition(":")):
        raise ValueError("not module:function")
    return text


def _seconds(value: object) -> object:
    if isinstance(value, str) and not (value := parse_seconds(value, unit_optional=True)):
        raise ValueError("zero")
    return value


def _certificate_name(name: str) -> str:
    if not name.isprintable() or len(name.strip()) > LONGEST_NAME:
        raise _DetailedError(
            f"has {name[:80]!a}, which no certificate can be named. A name has up to {LONGEST_NAME} "
            "printable characters, on one line."
        )
    return _stripped(name)


def _distinct(items: list[str]) -> list[str]:
    if len(set(items)) < len(items):
        raise _DetailedError(f"must be a list with nothing in it twice, not {items!r:.80}.")
    return items


def _not_dotted(value: object) -> object:
    if isinstance(value, dict):
        raise _DetailedError('is read as a table. A name with a dot needs quotes, as in "a.example.org" = 2.')
    return value


def _known_version(version: int) -> int:
    if version != VERSION:
        raise _DetailedError(f"is {version}, and this gradward reads {VERSION}. Upgrade it.")
    return version


# 1e5 is a whole number, and a single item may stand without its brackets.
_WHOLE = BeforeValidator(lambda value: int(value) if type(value) is float and value.is_integer() else value)
_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_UNBOUNDED = BeforeValidator(
    lambda value: math.inf if type(value) in (int, float) and value > _HUGE else value
)
_Count = Annotated[int, Field(ge=1, lt=2**62), _WHOLE]
_CountFromZero = Annotated[int, Field(ge=0, lt=2**62), _WHOLE]
_Positive = Annotated[float, Field(gt=0, le=_HUGE)]
_Seconds = Annotated[_Positive, BeforeValidator(_seconds)]
_Text = Annotated[str, AfterValidator(_stripped)]
_Texts = Annotated[list[_Text], AfterValidator(_distinct), _ONE_OR_MORE]
_Names = Annotated[list[Annotated[str, AfterValidator(_certificate_name)]], AfterValidator(_distinct)]
_Path = Annotated[Path, BeforeValidator(_path)]
_COUNT, _COUNT_FROM_ZERO = (f"a whole number, {least} or more, without quotes" for least in (1, 0))


class _Table(BaseModel, strict=True, extra="forbid"):
    """A field's description ends the sentence "KEY must be". Its owner checks a field of type `Any`."""


class TlsTable(_Table):
    """`[tls]`: the server's certificate, its CA and revocation list, and who may administer the job."""

    credentials: _Path = Field(description="the folder that `gradward ca issue` made for the server")
    authority: _Path | None = Field(None, description="the folder that `gradward ca init` made")
    crl: _Path | None = Field(None, description="the path of a revocation list")
    operators: Annotated[_Names, _ONE_OR_MORE] = Field([], description='a list such as ["ops"]')


class GuardTable(_Table):
    """`[guard]`: the aggregation rule, detection and replay audits."""

    rule: _Text = Field("auto", description='a name such as "auto"')
    f: _CountFromZero | None = Field(None, description=_COUNT_FROM_ZERO)
    action: Any = "exclude"
    iid: bool | None = Field(None, description="true or false, without quotes")
    momentum: Any = 0.0
    seed: _CountFromZero | None = Field(None, description=_COUNT_FROM_ZERO)
    max_rise: Annotated[float, Field(gt=0), _UNBOUNDED] | None = Field(
        None, description="a share above 0, such as 0.5, or inf"
    )
    replay_share: Any = None
    replay_tolerance: Any = None


class CheckpointsTable(_Table):
    """`[checkpoints]`: how often the job is saved, and the key that signs it."""

    every: _Count = Field(100, description=_COUNT)
    keep: _Count = Field(3, description=_COUNT)
    key: _Path | None = Field(None, description="a key from `gradward keygen`")
    heads_dir: _Path | None = Field(None, description="a folder")


class HoneypotTable(_Table):
    """`[honeypot]`: credentials and ports that no honest machine uses."""

    decoys: Annotated[_Names, _ONE_OR_MORE] = Field([], description='a list such as ["gpu-9"]')
    endpoints: _Texts = Field([], description='a list such as ["0.0.0.0:29500"]')


class AlertsTable(_Table):
    """`[alerts]`: where events and metrics are sent."""

    prometheus: Any = None
    tensorboard: _Path | None = Field(None, description="a folder")
    webhook: _Texts = Field([], description='a list such as ["https://alerts.example.org/hook"]')
    syslog: _Texts = Field([], description='a list such as ["127.0.0.1:514"]')


class AttestationTable(_Table, extra="allow"):
    """`[attestation]`: its keys are checked by the attestation policy."""

    every: Annotated[Any, BeforeValidator(_seconds)] = Field(None, description=_SECONDS)


class JobFile(_Table):
    """A `job.toml` whose values each have the right type and range. `config` checks that they agree."""

    version: Annotated[_Count, AfterValidator(_known_version)] = Field(VERSION, description=_COUNT)
    model: Annotated[_Text, AfterValidator(_factory)] = Field(
        description='the function that makes the model and its optimizer, such as "job:make"'
    )
    steps: _Count = Field(description=_COUNT)
    workers: Annotated[_Names, Field(min_length=1)] | Annotated[int, Field(ge=1, lt=2**62)] = Field(
        description='their number, 1 or more, or their names, as in ["gpu-1", "gpu-2", "gpu-3"]'
    )
    listen: Any = None
    run_dir: _Path | None = Field(None, description="a folder for the checkpoints and the log")
    deadline: _Seconds = Field(60.0, description=_SECONDS)
    grace: _Seconds | None = Field(None, description=_SECONDS)
    quorum: _Count | None = Field(None, description=_COUNT)
    local_steps: _Count = Field(1, description=_COUNT)
    secure_groups: Any = None
    tls: TlsTable
    guard: GuardTable
    checkpoints: CheckpointsTable
    honeypot: HoneypotTable
    alerts: AlertsTable
    weights: dict[str, Annotated[_Positive, BeforeValidator(_not_dotted)]] = Field(
        {}, description="a number above 0"
    )
    attestation: AttestationTable | None = None


_TABLES: dict[str, type[_Table]] = {
    "tls": TlsTable,
    "guard": GuardTable,
    "checkpoints": CheckpointsTable,
    "honeypot": HoneypotTable,
    "alerts": AlertsTable,
}
_OPEN_TABLES: dict[str, type[_Table]] = {"weights": _Table, "attestation": AttestationTable}


def read_job_file(path: Path) -> JobFile:
    """Raises `ConfigError` for the fault that should be fixed first."""
    values: dict[str, Any] = {name: {} for name in _TABLES} | _read_toml(path)
    try:
        return JobFile.model_validate(values, context={"folder": path.absolute().parent})
    except ValidationError as error:
        # A newer version may explain an unknown key, and a misspelt key a missing one.
        first = min(error.errors(), key=lambda e: (e["loc"] != ("version",), e["type"] != "extra_forbidden"))
        raise ConfigError(f"{path}: {_explain(dict(first), values)}") from None


def _explain(error: dict[str, Any], values: dict[str, Any]) -> str:
    """One of pydantic's errors in the terms of the file."""
    (key, *inner), table = error["loc"], ""
    model: type[_Table] = JobFile
    if key in (tables := _TABLES | _OPEN_TABLES):
        if not inner:
            return f"{key} must be a table, under a line [{key}], not {values[key]!r:.80}."
        table, model, values, key = key, tables[key], values[key], inner[0]
    path = f"{table}.{key}" if table else key
    if error["type"] == "extra_forbidden":
        return _explain_unknown(table, key, path)
    if isinstance(fault := error.get("ctx", {}).get("error"), _DetailedError):
        return f"{path} {fault}"
    wanted = (model.model_fields.get(key) or JobFile.model_fields[table]).description
    if key not in values:
        return f"{path} is missing. It must be {wanted}."
    return f"{path} must be {wanted}, not {values[key]!r:.80}."


def _explain_unknown(table: str, key: str, path: str) -> str:
    if path == "guard.redundancy":
        return "guard.redundancy is for DDP. A server has replay audits: see guard.replay_share."
    for name, model in _TABLES.items():
        if key in model.model_fields:
            return f"{path} is in the wrong place. Move it under [{name}]."
    if key in JobFile.model_fields and key not in _TABLES | _OPEN_TABLES:
        return f"{path} is in the wrong place. Move it at the top, before any [table]."
    return str(
        unknown(f"key in [{table}]:" if table else "key", key, _TABLES.get(table, JobFile).model_fields)
    )


def _read_toml(path: Path) -> dict[str, Any]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is not a file. Give the path of a job.toml.")
    data = read_typed(path, "a job's settings")
    try:
        text = decoded(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
    lines = re.split(r"\r\n|\r|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except (ValueError, RecursionError) as error:
        found = re.search(r"at line (\d+)", str(error))
        wrong = lines[int(found[1]) - 1] if found else lines[-1]
        hint = next((hint for pattern, hint in _HINTS if re.search(pattern, wrong)), "")
        key = printable(wrong.partition("=")[0].strip()[:60])  # The value may be a secret.
        raise ConfigError(f"{path} is not TOML, near {key!r}: {error}. {hint}".strip()) from None
