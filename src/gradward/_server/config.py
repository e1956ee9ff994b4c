"""Turns `job.toml` into a server's configuration, and refuses settings that do not go together."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gradward._base.errors import ConfigError, unknown
from gradward._core import (
    MAX_WORKERS,
    Rule,
    Settings,
    check_settings,
    check_share,
    check_tolerance,
    takes_weights,
)
from gradward._evidence import Listener, Prometheus, Syslog, TensorBoard, Webhook
from gradward._server.attestation.policy import Policy
from gradward._server.job_file import AlertsTable, JobFile, TlsTable, read_job_file, resolve_path
from gradward._server.protocol.addresses import DEFAULT_PORT, Address, parse_address
from gradward._server.protocol.job_spec import (
    JobSpec,
    check_group_size,
    group_limits,
    incompatible,
    tolerance_and_quorum,
)


@dataclass(frozen=True)
class Storage:
    """Where a job keeps its checkpoints and audit log, and how many checkpoints."""

    run_dir: Path
    log_dir: Path
    key: Path
    makes_key: bool  # The key has its default name, and is made if it is missing.
    heads_dir: Path | None
    every: int
    keep: int


@dataclass(frozen=True)
class Config:
    """Everything that a server is built from, checked before anything starts."""

    folder: Path
    factory: str
    listen: Address
    spec: JobSpec
    settings: Settings
    max_rise: float | None
    replay_share: float | None
    replay_tolerance: float | None
    tls: TlsTable
    storage: Storage
    policy: Policy | None
    endpoints: tuple[Address, ...]
    listeners: tuple[Listener, ...]


def read_config(path: Path) -> Config:
    """Raises `ConfigError` with the file, the key and the fix."""
    file = read_job_file(path)
    try:
        return _config(file, path.absolute())
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _config(file: JobFile, path: Path) -> Config:
    folder, guard, checkpoints = path.parent, file.guard, file.checkpoints
    spec, settings = _spec(file)
    with _under("guard"):
        tolerance = check_tolerance(guard.replay_tolerance)
        share = None if guard.replay_share is None else check_share(guard.replay_share, "guard.replay_share")
    run_dir = file.run_dir or resolve_path(folder, f"runs/{path.stem}")
    key = checkpoints.key or resolve_path(folder, f"{path.stem}.key")
    return Config(
        folder,
        file.model,
        parse_address(f"127.0.0.1:{DEFAULT_PORT}" if file.listen is None else file.listen, "listen"),
        spec,
        settings,
        guard.max_rise,
        share,
        tolerance,
        file.tls,
        Storage(
            run_dir,
            run_dir,
            key,
            not checkpoints.key,
            checkpoints.heads_dir,
            checkpoints.every,
            checkpoints.keep,
        ),
        Policy.from_table(file.attestation.model_dump(exclude_unset=True), folder)
        if file.attestation
        else None,
        tuple(parse_address(each, "honeypot.endpoints") for each in file.honeypot.endpoints),
        tuple(_listeners(file.alerts)),
    )


def _spec(file: JobFile) -> tuple[JobSpec, Settings]:
    guard, weights, workers = file.guard, file.weights, file.workers
    planned, listed = (workers, ()) if isinstance(workers, int) else (len(workers), tuple(workers))
    if planned > MAX_WORKERS:
        raise ConfigError(f"workers is {planned:,}, and a server handles 1 to {MAX_WORKERS:,}.")
    if weights:
        _check_weights(weights, listed)
    with _under("guard"):
        rule, iid = Rule(guard.rule, guard.f), False if weights and guard.iid is None else guard.iid
        settings = check_settings(planned, rule, None, guard.action, iid, guard.momentum, guard.seed, {})
    if weights and not takes_weights(rule):
        raise ConfigError(
            f"guard.rule {rule.name} cannot take [weights]: it counts every gradient alike. Use auto or "
            "clip+mean."
        )
    if file.secure_groups is None:
        size, (f, quorum) = 0, tolerance_and_quorum(rule, planned, file.quorum)
    else:
        size = check_group_size(file.secure_groups, "secure_groups")
        if weights or settings.momentum:
            raise incompatible("[weights]" if weights else "guard.momentum")
        settings = replace(settings, checks={"secure_groups": {"size": size, "groups": planned // size}})
        f, quorum = group_limits(rule, planned, size, file.quorum)
    operators, decoys = frozenset(file.tls.operators), frozenset(file.honeypot.decoys)
    if both := ({*listed, *operators} & decoys) | ({*listed} & operators):
        raise ConfigError(
            f"{min(both)!r} is in two of workers, tls.operators and honeypot.decoys. Give each name one role."
        )
    timing = file.deadline, file.grace, file.local_steps
    spec = JobSpec(planned, file.steps, f, quorum, *timing, listed, operators, decoys, weights, size)
    return spec, replace(settings, workers=(), tolerance=f, planned=planned)


def _check_weights(weights: dict[str, float], listed: tuple[str, ...]) -> None:
    if not listed:
        raise ConfigError('[weights] needs the workers by name, as in workers = ["gpu-1", "gpu-2", "gpu-3"].')
    if extra := [name for name in weights if name not in listed]:
        raise unknown("worker in [weights]:", extra[0], listed)
    if missing := [name for name in listed if name not in weights]:
        raise ConfigError(f"weights.{missing[0]} is missing. Give every worker a weight, or none.")


def _listeners(alerts: AlertsTable) -> Iterator[Listener]:
    with _under("alerts"):
        if isinstance(alerts.prometheus, str):
            address = parse_address(alerts.prometheus, "prometheus")
            yield Prometheus(address.port, host=address.host)
        elif alerts.prometheus is not None:
            yield Prometheus(alerts.prometheus)
        if alerts.tensorboard:
            yield TensorBoard(alerts.tensorboard)
        yield from map(Webhook, alerts.webhook)
        yield from map(Syslog, alerts.syslog)


@contextlib.contextmanager
def _under(table: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise error if str(error).startswith(f"{table}.") else ConfigError(f"[{table}] {error}") from None
