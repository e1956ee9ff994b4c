import json
import os
import random
import re
import tracemalloc

import pytest

from gradward import ArtefactError
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit import lines
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import Job, first_problem, forge, lines_of, put, steps, write

SIGNED = {
    "a key twice": (b'"norm":0.25', b'"norm":0.25,"norm":1'),
    "a field twice": (b'"message":""', b'"message":"","seq":3'),
    "a hash of its own": (b'"message":""', b'"message":"","hash":""'),
    "not UTF-8": (b'"message":""', b'"message":"\xff"'),
    "half a character": (b'"message":""', b'"message":"\\uD800"'),
    "a bare NaN": (b"0.25", b"NaN"),
    "a number too long": (b"0.25", b"9" * 100_000),
    "a step past any count": (b'"step":2', b'"step":' + b"9" * 30),
    "deep": (b"0.25", b"[" * 40 + b"]" * 40),
    "bottomless": (b"0.25", b"[" * 200_000),
    "giant": (b"0.25", b'"%b"' % (b"x" * lines.LONGEST_LINE)),
    "two objects": (b'"message":""', b'"message":""}{"a":1'),
    "a step in words": (b'"step":2', b'"step":"2"'),
    "a worker that is a list": (b'"workers":[]', b'"workers":[[]]'),
    "a gap of nothing": (b'"kind":"step"', b'"kind":"gap"'),
    "a start of nothing": (b'"kind":"step"', b'"kind":"start"'),
}


@pytest.mark.parametrize("name", SIGNED)
def test_a_line_that_is_not_strict_fails_though_it_is_signed(tmp_path, name):
    rows = lines_of(log := write(tmp_path, signer=(signer := Signer.fresh())))
    forge(log, [*rows[:3], rows[3].replace(*SIGNED[name]), *rows[4:]], signer)
    assert first_problem(verify(tmp_path)) == ("malformed", 3)
    assert [record["seq"] for record in read(log) if record["seq"] != 3] == [0, 1, 2, 4, 5, 6, 7, 8, 9]


def places(value):
    """Each container in a record, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_no_value_in_a_signed_start_record_breaks_the_verifier(tmp_path):
    job = Job(tmp_path, ranks=(0, 1)).write_all(steps(1))
    job.attempt = "b"
    rows = lines_of(log := job.write_all(steps(1)).folder / "audit-rank0.jsonl")
    prefix, chance, failures = lines.PREFIX.match(rows[3])[0], random.Random(0), 0
    for _ in range(150):
        record = json.loads(b"{" + rows[3][len(prefix) : -lines.SEAL] + b"}")
        container, key = chance.choice(list(places(record)))
        container[key] = chance.choice([None, True, -1, 10**30, 1.5, "", "\x1b[2J", "../x", [], [[]], {}])
        line = prefix + json.dumps(record, separators=(",", ":"))[1:-1].encode() + rows[3][-lines.SEAL :]
        forge(log, [*rows[:3], line, *rows[4:]], job.signers[0])
        result = verify(tmp_path)
        assert all(text.isprintable() for text in (*result.notes, *(one.message for one in result.problems)))
        failures += not result.ok
    assert failures > 100


@pytest.mark.parametrize("suffix", [".jsonl", ".head"])
def test_a_terabyte_without_a_newline_is_not_read(tmp_path, suffix):
    log = write(tmp_path)
    os.truncate(log.with_suffix(suffix), 2**40)
    assert verify(tmp_path).status == "tampered"
    assert len(list(read(log))) == 10
    write(tmp_path, attempt="b")
    assert verify(tmp_path).status == "tampered"
    log.unlink()


@pytest.mark.parametrize("target", ["/dev/zero", "audit.jsonl", "nowhere"])
def test_a_link_to_no_file_is_a_finding(tmp_path, target):
    (log := write(tmp_path)).unlink()
    log.symlink_to(target)
    assert verify(tmp_path).status == "tampered"
    with pytest.raises(ArtefactError, match="Cannot read"):
        next(read(log))


def test_a_file_name_stays_text(tmp_path):
    write(tmp_path)
    (tmp_path / os.fsdecode(b"audit\x1b[2J\n\xff.jsonl")).write_text("[]\n")
    result = verify(tmp_path)
    assert "audit\\x1b[2J\\n\\udcff.jsonl, line 1" in result.summary
    assert not re.search(r"(?<!\\)\\u(001b|dcff)", json.dumps(result.document()))


def test_changed_line_endings_are_named_as_such_and_can_still_be_read(tmp_path):
    log = write(tmp_path)
    put(log, [row[:-1] + b"\r\n" for row in lines_of(log)])
    assert "line ending" in verify(tmp_path).problems[0].message
    assert len(list(read(log))) == 10


def test_memory_does_not_grow_with_the_records(tmp_path):
    def peak(folder, count):
        Job(folder, ranks=(0, 1)).write_all(steps(count), heads_dir=folder / "vault")
        tracemalloc.start()
        try:
            assert verify(folder, heads=[folder / "vault"]).logs[1].records == count + 2
            assert sum(1 for _ in read(folder / "audit-rank0.jsonl")) == count + 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(tmp_path / "short", 200) + 16_000 > peak(tmp_path / "long", 2500)
