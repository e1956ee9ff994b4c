"""Lists the hosts of named ranks for the scheduler, and ends the job at its next checkpoint.

The list is a folder with a file for each host. So several ranks can add to it without a lock, a restart loses
no entry, and `ls` gives the names.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gradward._base.errors import ConfigError, WorkerNamedError
from gradward._base.events import Event, Worker
from gradward._base.files import write_atomically
from gradward._base.text import listed, matches, printable
from gradward._core import Guard
from gradward._distributed.handshake import MACHINE_VARIABLE, Handshake
from gradward._distributed.job import Job

FORMAT, VERSION = "gradward.drain", 1
# Each rank states its own host, and the name ends up in a path and on a command line. With these characters
# it is no option, pattern, list or other folder. To Slurm, ALL means every node.
_HOST = r"(?!(?i:all)$)[A-Za-z0-9][\w.-]{0,252}"
_LARGEST_RECORD = 1 << 24


def hosts_of(handshake: Handshake, workers: Iterable[Worker]) -> list[str]:
    """The nodes on which these workers run. In a machine's name, a slash and what follows is a device."""
    wanted = set(workers)
    places = (
        at for worker, at in zip(handshake.workers, handshake.placements, strict=True) if worker in wanted
    )
    return list(dict.fromkeys(place.host.partition("/")[0] for place in places))


def drain_folder(job: Job) -> Path | None:
    """None unless hosts are to be listed. GRADWARD_MODE turns that off with the defence."""
    return job.checked.drain_dir if job.switch == "on" and job.exchange is not None else None


def check_drain(job: Job) -> None:
    """If a host could not be listed when the time comes, all ranks raise now."""
    handshake, problem = job.handshake, ""
    if (folder := drain_folder(job)) is None:
        return
    if odd := [repr(host) for host in hosts_of(handshake, handshake.workers) if not matches(_HOST, host)]:
        raise ConfigError(
            f"drain_dir cannot list a host named {listed(odd, 3)}. Set {MACHINE_VARIABLE} to the name that "
            "the scheduler has for the node: letters, digits, dots, hyphens and underscores, and not ALL."
        )
    if job.rank in handshake.log_writers():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(prefix=".", dir=folder).close()
        except OSError as error:
            problem = f"Cannot write in drain_dir {printable(folder)}: {error.strerror}."
    handshake.raise_first(job.exchange, problem)


class Drain:
    """Follows the verdicts of this attempt. Those from a loaded state have had their turn.

    The ranks that write the audit log also write the list, since any one may be the faulty one.
    """

    def __init__(self, job: Job, guard: Guard, folder: Path) -> None:
        self._folder, self._restart = folder, job.options.restart
        self._handshake, self._exchange = job.handshake, job.need_exchange()
        self._writers, self._recorder = job.handshake.log_writers(), guard.monitor.recorder
        self._verdicts: dict[tuple[Worker, ...], Mapping[str, Any]] = {}  # By the ranks that each is about.
        self._hosts: dict[tuple[Worker, ...], list[str]] = {}  # Those that each of them is against.
        self._by_replica = job.replica is not None
        self._since: int | None = None  # The step of the first verdict that no checkpoint has followed.
        self._listed: set[str] = set()  # The hosts that this rank has listed.
        roster = guard.engine.roster
        self._listener, roster.listener = roster.listener, self._hear

    def after_checkpoint(self, step: int) -> None:
        """Ends the job if that is due. All ranks call it in the step that tells them of the checkpoint.

        They have all reached that step, so all have written their parts. It has made no update yet.
        """
        if not self._restart or self._since is None or step <= self._since:
            return
        self._since = None
        votes = self._exchange.all_gather_bytes(bytes([bool(self._listed)]))
        if 2 * sum(bool(votes[rank][0]) for rank in self._writers) > len(self._writers):
            ranks = [repr(rank) for ranks in self._verdicts for rank in ranks]
            raise WorkerNamedError(
                f"The job ends after its checkpoint at step {step}, because rank {listed(ranks)} was named. "
                f"Resume from that checkpoint without the hosts in {printable(self._folder)}."
            )

    def _hear(self, event: Event) -> None:
        if self._listener is not None:
            self._listener(event)
        if event.kind in ("named", "group_named"):
            hosts = hosts_of(self._handshake, event.workers)
            if self._by_replica:  # The verdict has the hosts of all its ranks, unless it singles one out.
                hosts = list(dict.fromkeys(each.partition("/")[0] for each in event.data["host"].split(",")))
                if len(hosts) > 1:
                    for host in hosts:
                        self._withhold(
                            host, event, "the verdict does not show which of the replica's hosts is at fault"
                        )
                    return
            self._verdicts[event.workers], self._hosts[event.workers] = event.data, hosts
            self._since = event.step if self._since is None else self._since
        elif event.kind not in ("pardoned", "group_pardoned") or not self._verdicts.pop(event.workers, None):
            return
        if self._exchange.rank not in self._writers:
            return
        for host in self._hosts[event.workers]:
            try:
                self._update(host, event)
            except OSError as error:  # The job is still protected, so it goes on.
                self._withhold(host, event, f"drain_dir cannot be written: {error.strerror}")

    def _update(self, host: str, event: Event) -> None:
        """Make the host's file say what stands against it now."""
        here = {at: each for at, each in self._verdicts.items() if host in self._hosts[at]}
        if not here:
            if host in self._listed:
                self._listed.remove(host)
                (self._folder / host).unlink(missing_ok=True)
            return
        if host not in self._listed and (objection := self._objection(host, event.workers)):
            self._withhold(host, event, objection)
            return
        record = {
            "format": FORMAT,
            "version": VERSION,
            "host": host,
            "attempt": self._handshake.token,
            "ranks": sorted({rank for ranks in here for rank in ranks}),
            "verdicts": list(here.values()),
        }
        write_atomically(self._folder / host, json.dumps(record, indent=1).encode() + b"\n")
        if host not in self._listed:
            self._listed.add(host)
            message = f"Host {host!r} is listed in {printable(self._folder)}, to be drained."
            self._emit(
                "drain", host, event, message + " The job ends at its next checkpoint." * self._restart
            )

    def _objection(self, host: str, workers: tuple[Worker, ...]) -> str | None:
        """Why another restart would not help. Without this, one bad shard could drain a whole cluster."""
        earlier = dict(self._earlier_entries())
        if host in earlier:
            return "it was listed before this attempt, and the launcher has used it all the same"
        for other, ranks in earlier.items():
            if same := [worker for worker in workers if worker in ranks]:
                return (
                    f"rank {same[0]} was also named on {other!r}, so the cause seems to follow the rank's "
                    "number, as its data do"
                )
        return None

    def _earlier_entries(self) -> Iterator[tuple[str, list[int]]]:
        """Each with its ranks. A file of another kind, such as an operator's own, only lists a host."""
        for path in sorted(each for each in self._folder.iterdir() if matches(_HOST, each.name)):
            record = None
            with contextlib.suppress(OSError, ValueError, RecursionError):
                if path.is_file() and path.stat().st_size <= _LARGEST_RECORD:
                    record = json.loads(path.read_bytes())
            match record:
                case {"format": "gradward.drain", "version": 1, "attempt": attempt, "ranks": list(ranks)}:
                    if attempt != self._handshake.token:
                        yield path.name, ranks
                case _:
                    yield path.name, []

    def _withhold(self, host: str, event: Event, cause: str) -> None:
        self._emit("not_drained", host, event, f"The job goes on with host {host!r}: {cause}.")

    def _emit(self, kind: str, host: str, cause: Event, message: str) -> None:
        self._recorder.emit(Event(kind, cause.step, message, cause.workers, {"host": host}), shared=False)
