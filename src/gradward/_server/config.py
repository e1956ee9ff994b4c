"""What `job.toml` says, checked whole before anything starts."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gradward._base.errors import ConfigError, unknown
from gradward._core.aggregation.rule import Rule
from gradward._core.guard.settings import Settings, check_settings
from gradward._core.replay.terms import check_share, check_tolerance
from gradward._evidence.live import Listener
from gradward._evidence.live.listeners import Prometheus, Syslog, TensorBoard, Webhook
from gradward._server.addresses import DEFAULT_PORT, Address, parse_address
from gradward._server.attestation import Policy
from gradward._server.protocol.masked.masker import check_size
from gradward._server.protocol.masked.terms import clash, group_terms
from gradward._server.protocol.terms import Terms, tolerance_and_quorum
from gradward._server.tables import Table, read_toml

VERSION = 1
_KEYS = {
    "": (
        *("version", "model", "steps", "workers", "listen", "run_dir"),
        *("deadline", "grace", "quorum", "local_steps", "secure_groups"),
    ),
    "tls": ("credentials", "authority", "crl", "operators"),
    "guard": (
        "rule",
        "f",
        "action",
        "iid",
        "momentum",
        "seed",
        "max_rise",
        "replay_share",
        "replay_tolerance",
    ),
    "checkpoints": ("every", "keep", "key", "heads_dir"),
    "honeypot": ("decoys", "endpoints"),
    "alerts": ("prometheus", "tensorboard", "webhook", "syslog"),
}
_OPEN_TABLES = ("weights", "attestation")
_HOMES = {key: table for table, keys in _KEYS.items() for key in keys}


@dataclass(frozen=True)
class Tls:
    credentials: Path
    authority: Path | None
    crl: Path | None


@dataclass(frozen=True)
class Keeping:
    run_dir: Path
    log_dir: Path
    key: Path
    makes_key: bool  # The key has its default name, and is made if it is missing.
    heads_dir: Path | None
    every: int
    keep: int


@dataclass(frozen=True)
class Config:
    folder: Path
    factory: str
    listen: Address
    terms: Terms
    settings: Settings
    max_rise: float | None
    replay_share: float | None
    replay_tolerance: float | None
    tls: Tls
    keeping: Keeping
    policy: Policy | None
    endpoints: tuple[Address, ...]
    listeners: tuple[Listener, ...]


def read_config(path: Path) -> Config:
    values = read_toml(path)
    try:
        return _config(Table(values, "", path.absolute().parent), path.absolute())
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _config(top: Table, path: Path) -> Config:
    if top.whole("version", 1, VERSION) != VERSION:
        raise ConfigError(
            f"version is {top.values['version']}, and this gradward reads {VERSION}. Upgrade it."
        )
    top.only((*_KEYS[""], *filter(None, _KEYS), *_OPEN_TABLES), _HOMES)
    tables = {name: top.table(name) for name in filter(None, _KEYS)}
    if "redundancy" in tables["guard"].values:
        raise ConfigError("guard.redundancy is for DDP. A server has replay audits: see guard.replay_share.")
    for name, table in tables.items():
        table.only(_KEYS[name], _HOMES)
    tls, guard, keeping = tables["tls"], tables["guard"], tables["checkpoints"]
    wanted = 'the function that makes the model and its optimizer, such as "job:make"'
    if not all((factory := top.text("model", wanted)).rpartition(":")):
        raise top.wrong("model", wanted)
    terms, settings = _terms(top, tables)
    run_dir = top.path("run_dir", "a folder for the checkpoints and the log", f"runs/{path.stem}")
    attestation = dict(top.table("attestation").values)
    if isinstance(attestation.get("every"), str):
        attestation["every"] = top.table("attestation").seconds("every", None)
    return Config(
        path.parent,
        factory,
        parse_address(top.values.get("listen", f"127.0.0.1:{DEFAULT_PORT}"), "listen"),
        terms,
        settings,
        guard.number("max_rise", "a share above 0, such as 0.5, or inf", None, infinite=True),
        *_replay(guard),
        Tls(
            tls.path("credentials", "the folder that `gradward ca issue` made for the server"),
            tls.path("authority", "the folder that `gradward ca init` made", None),
            tls.path("crl", "the path of a revocation list", None),
        ),
        Keeping(
            run_dir,
            run_dir,
            keeping.path("key", "a key from `gradward keygen`", f"{path.stem}.key"),
            "key" not in keeping.values,
            keeping.path("heads_dir", "a folder", None),
            keeping.whole("every", 1, 100),
            keeping.whole("keep", 1, 3),
        ),
        Policy.from_table(attestation, path.parent) if "attestation" in top.values else None,
        tuple(
            parse_address(each, "honeypot.endpoints")
            for each in tables["honeypot"].texts("endpoints", "0.0.0.0:29500")
        ),
        tuple(_listeners(tables["alerts"])),
    )


def _terms(top: Table, tables: dict[str, Table]) -> tuple[Terms, Settings]:
    guard = tables["guard"]
    listed: tuple[str, ...] = ()
    if isinstance(top.values.get("workers"), list):
        listed = top.names("workers", "gpu-1")
    elif type(top.values.get("workers")) is not int:
        raise top.wrong("workers", 'their number, or their names, as in ["gpu-1", "gpu-2", "gpu-3"]')
    planned = len(listed) or top.whole("workers", 1)
    weights = _weights(top.table("weights"), listed)
    with _under("guard"):
        rule = Rule(guard.text("rule", 'a name such as "auto"', "auto"), guard.whole("f", 0, None))
        settings = check_settings(
            planned,
            rule,
            None,
            guard.values.get("action", "exclude"),
            guard.flag("iid", not weights),
            guard.values.get("momentum", 0.0),
            guard.whole("seed", 0, None),
            {},
        )
    if weights and not rule._takes_weights:
        raise ConfigError(
            f"guard.rule {rule.name} cannot take [weights]: it counts every row alike. Use auto or clip+mean."
        )
    size, quorum = 0, top.whole("quorum", 1, None)
    if "secure_groups" in top.values:
        size = check_size(top.values["secure_groups"], "secure_groups")
        if weights or settings.momentum:
            raise clash("[weights]" if weights else "guard.momentum")
        settings = replace(settings, checks={"secure_groups": {"size": size, "groups": planned // size}})
    f, quorum = (
        group_terms(rule, planned, size, quorum) if size else tolerance_and_quorum(rule, planned, quorum)
    )
    operators, decoys = tables["tls"].names("operators", "ops"), tables["honeypot"].names("decoys", "gpu-9")
    if both := ({*listed, *operators} & {*decoys}) | ({*listed} & {*operators}):
        raise ConfigError(
            f"{min(both)!r} is in two of workers, tls.operators and honeypot.decoys. Give each name one part."
        )
    terms = Terms(
        planned,
        top.whole("steps", 1),
        f,
        quorum,
        top.seconds("deadline", 60.0),
        top.seconds("grace", None),
        top.whole("local_steps", 1, 1),
        listed,
        frozenset(operators),
        frozenset(decoys),
        weights,
        size,
    )
    return terms, replace(settings, workers=(), tolerance=f, planned=planned)


def _replay(guard: Table) -> tuple[float | None, float | None]:
    share = guard.values.get("replay_share")
    with _under("guard"):
        tolerance = check_tolerance(guard.values.get("replay_tolerance"))
        return None if share is None else check_share(share, "guard.replay_share"), tolerance


def _weights(table: Table, listed: tuple[str, ...]) -> dict[str, float]:
    if table.values and not listed:
        raise ConfigError('[weights] needs the workers by name, as in workers = ["gpu-1", "gpu-2", "gpu-3"].')
    for name, value in table.values.items():
        if isinstance(value, dict):
            raise ConfigError(
                f'In [weights], a name with a dot needs quotes, as in "{name}.example.org" = 2.'
            )
        if name not in listed:
            raise unknown("worker in [weights]:", name, listed)
    if table.values and (missing := [name for name in listed if name not in table.values]):
        raise ConfigError(f"weights.{missing[0]} is missing. Give every worker a weight, or none.")
    return {name: table.number(name, "a number above 0", 1.0) for name in table.values}


def _listeners(table: Table) -> Iterator[Listener]:
    with _under("alerts"):
        if isinstance(where := table.values.get("prometheus"), str):
            address = parse_address(where, "prometheus")
            yield Prometheus(address.port, host=address.host)
        elif where is not None:
            yield Prometheus(where)
        if folder := table.path("tensorboard", "a folder", None):
            yield TensorBoard(folder)
        yield from map(Webhook, table.texts("webhook", "https://alerts.example.org/hook"))
        yield from map(Syslog, table.texts("syslog", "127.0.0.1:514"))


@contextlib.contextmanager
def _under(table: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise error if str(error).startswith(f"{table}.") else ConfigError(f"[{table}] {error}") from None
