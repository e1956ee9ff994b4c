"""Small logs, and what a forger would do to them."""

import json
import re
import time
from hashlib import sha256

from gradward import Event
from gradward._base.signing import Signer
from gradward._evidence import AuditLog, WriterIdentity, log_name
from gradward._evidence.audit import heads, lines

SETTINGS = {"rule": "auto", "f": None, "action": "exclude", "iid": True, "momentum": None}
END = Event("end", 0, "Closed.", data={"summary": {}})


def start(rank=None, **changes):
    data = {"workers": [0, 1, 2, 3], "seats": None, "writer": rank, "settings": SETTINGS, **changes}
    return Event("start", 0, "Guarding 4 workers.", data=data)


def step(number, n=4):
    sizes = [100 + (number + worker) % 7 for worker in range(n)]
    data = {"suspect": [], "absent": [], "distance": sizes, "length": sizes, "norm": 0.25, "spread": 1.5}
    return Event("step", number, "", data=data)


def steps(count):
    return [step(number) for number in range(count)]


def begin(folder, signer=None, attempt="a", rank=None, first=None, **options):
    signer = signer or Signer.fresh()
    return AuditLog(folder, log_name(rank), signer, attempt=attempt, start=first or start(rank), **options)


def write(folder, events=None, closed=True, **options):
    """One attempt. Unless `closed`, the files are left as `kill -9` after the last event would leave them."""
    log = begin(folder, **options)
    for event in steps(8) if events is None else events:
        log.append(event)
    left = {} if closed else {path: path.read_bytes() for path in (log.path, log.path.with_suffix(".head"))}
    log.close(END)
    for path, data in left.items():
        path.write_bytes(data)
    return log.path


class Job:
    """Three writers with keys of their own."""

    def __init__(self, folder, attempt="a", ranks=(0, 2, 4)):
        self.folder, self.attempt = folder, attempt
        self.signers = {rank: Signer.fresh() for rank in ranks}

    def options(self, rank):
        writers = [WriterIdentity(log_name(one), signer.public) for one, signer in self.signers.items()]
        return {"signer": self.signers[rank], "attempt": self.attempt, "writers": writers}

    def write(self, rank, events=None, **options):
        return write(self.folder, events, rank=rank, **self.options(rank) | options)

    def write_all(self, events=None, **options):
        for rank in self.signers:
            self.write(rank, events, **options)
        return self

    def erase(self, rank):
        for suffix in (".jsonl", ".head"):
            (self.folder / log_name(rank)).with_suffix(suffix).unlink()


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def put(path, rows):
    path.write_bytes(b"".join(rows))


def rechained(rows, signer=None):
    """Numbers and hashes made right again, as docs/audit.md defines them. Signatures too, given a key."""
    result, seal = [], b""
    for seq, row in enumerate(rows):
        body = re.sub(rb'^\{"seq":\d+', b'{"seq":%d' % seq, row[:-213])
        digest = sha256(seal + body).hexdigest().encode()
        signature = signer.sign(b"gradward record 1\n", digest) if signer else row[-131:-3]
        seal = b',"hash":"%b","sig":"%b"}\n' % (digest, signature)
        result.append(body + seal)
    return result


def forge(path, rows, signer):
    """What the holder of a key can do: the whole log signed again, with a head to match."""
    put(path, rows := rechained(rows, signer))
    attempt = json.loads(path.with_suffix(".head").read_bytes())["attempt"]
    digest = lines.hash_in(rows[-1]).decode()
    head = heads.Head(path.name, attempt, len(rows), path.stat().st_size, len(rows), digest, signer.public)
    path.with_suffix(".head").write_bytes(heads.signed(head, signer))


def first_problem(result):
    assert not result.ok
    return result.problems[0].kind, result.problems[0].record


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
