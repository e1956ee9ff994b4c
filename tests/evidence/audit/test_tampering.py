import json
import random
import shutil

import pytest

from gradward import ConfigError, Event
from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit import heads
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import first_problem, forge, lines_of, put, rechained, step, steps, write


@pytest.fixture
def log(tmp_path):
    """A start, 8 steps and an end."""
    return write(tmp_path)


def test_an_untouched_log_is_intact_and_each_record_is_seen(log):
    seen = []
    result = verify(log.parent, each=lambda name, record: seen.append((name, record)))
    assert (result.ok, result.status, result.problems, result.notes) == (True, "intact", (), ())
    assert [(one.name, one.records, one.outvoted) for one in result.logs] == [("audit.jsonl", 10, False)]
    assert seen == [("audit.jsonl", record) for record in read(log)]
    assert [record["kind"] for _, record in seen] == ["start", *["step"] * 8, "end"]


def mutate(rows, chance):
    """One change of any sort. Returns the file."""
    rows, at = list(rows), chance.randrange(len(rows))
    row, column = rows[at], chance.randrange(len(rows[at]))
    byte = bytes([chance.choice([*b' \t\r\n\0"019afAF,{}', chance.randrange(256)])])
    match chance.randrange(7):
        case 0:
            rows[at] = row[:column] + byte + row[column + 1 :]
        case 1:
            rows[at] = row[:column] + byte + row[column:]
        case 2:
            rows[at] = row[:column] + row[column + 1 :]
        case 3:
            del rows[at]
        case 4:
            rows.insert(chance.randrange(len(rows) + 1), row)
        case 5:
            rows.insert(chance.randrange(len(rows)), rows.pop(at))
        case 6:
            rows[at:] = [row[:column]]
    return b"".join(rows)


def test_any_single_mutation_fails_at_the_first_line_that_differs(tmp_path):
    write(tmp_path, closed=False)
    log = write(tmp_path, [step(8), Event("named", 8, "Worker 1 was named.", (1,))], attempt="b")
    rows, chance = lines_of(log), random.Random(0)
    for _ in range(500):
        if (changed := mutate(rows, chance)) == b"".join(rows):
            continue
        log.write_bytes(changed)
        good = max(count for count in range(len(rows) + 1) if changed.startswith(b"".join(rows[:count])))
        result = verify(tmp_path)
        assert result.status == "tampered", changed
        assert (result.problems[0].record, result.problems[0].line) == (good, good + 1), changed
        assert result.logs[0].records == good


@pytest.mark.parametrize("at", range(13))
def test_an_edit_with_the_hashes_recomputed_is_named_by_its_signature(tmp_path, at):
    write(tmp_path)
    log = write(tmp_path, steps(1), attempt="b")
    rows = lines_of(log)
    rows[at] = rows[at].replace(b'"message":"', b'"message":"x')
    put(log, rechained(rows))
    assert first_problem(verify(tmp_path)) == ("signature", at)


def test_a_removal_with_the_hashes_recomputed_is_named(log):
    rows = lines_of(log)
    put(log, rechained(rows[:4] + rows[5:]))
    assert first_problem(verify(log.parent))[1] == 4


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("ending", [b"\n", b""])
def test_a_forged_last_record_fails_and_no_restart_adopts_it(tmp_path, restart, ending):
    log = write(tmp_path, steps(3), closed=False)
    rows = lines_of(log)
    rows = rechained([*rows, rows[-1].replace(b'"shared":2', b'"shared":3')])
    log.write_bytes(b"".join(rows)[:-1] + ending)
    if restart:
        write(tmp_path, attempt="b")
    assert first_problem(verify(tmp_path))[1] == 4


def test_any_changed_byte_of_the_head_fails(log):
    head = log.with_suffix(".head")
    text = head.read_bytes()
    changed = [text[:at] + bytes([text[at] ^ 3]) + text[at + 1 :] for at in range(len(text))]
    assert not any(heads.checked(one) for one in changed)
    for one in (changed[36], changed[100], text[:-2] + b"\t\n", text + b"\n", text[:-1], b""):
        head.write_bytes(one)
        result = verify(log.parent)
        assert (result.status, first_problem(result)) == ("tampered", ("head", None))


DAMAGE = {
    "last three": (lambda log: put(log, lines_of(log)[:-3]), 7),
    "all records": (lambda log: put(log, []), 0),
    "half a line under the head": (lambda log: log.write_bytes(log.read_bytes()[:-150]), 9),
    "last newline": (lambda log: log.write_bytes(log.read_bytes()[:-1]), 9),
    "a space more": (lambda log: log.write_bytes(log.read_bytes() + b" "), 10),
    "a line more": (lambda log: log.write_bytes(log.read_bytes() + b"\n"), 10),
    "the log": (lambda log: log.unlink(), 0),
    "the head": (lambda log: log.with_suffix(".head").unlink(), None),
    "all records and the head": (lambda log: (put(log, []), log.with_suffix(".head").unlink()), None),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_at_the_end_fails_before_and_after_a_restart(log, name):
    damage, record = DAMAGE[name]
    damage(log)
    result = verify(log.parent)
    assert (result.status, result.problems[0].record) == ("tampered", record)

    left, told = log.read_bytes() if log.exists() else b"", []
    write(log.parent, attempt="b", on_trouble=lambda kind, _: told.append(kind))
    write(log.parent, attempt="c")
    result = verify(log.parent)
    assert told == ["log_damaged"]
    assert result.status == "tampered"
    assert record is None or result.problems[0].record == record
    aside = b"".join(path.read_bytes() for path in log.parent.glob("*.dropped-*"))
    assert left.endswith(aside)
    assert log.read_bytes().startswith(left.removesuffix(aside))


def test_a_cut_says_whether_lost_power_could_explain_it(tmp_path):
    signer = Signer.fresh()
    log = write(tmp_path, signer=signer)
    head = heads.checked(log.with_suffix(".head").read_bytes())
    rows = lines_of(log)
    assert head.synced == 10
    log.with_suffix(".head").write_bytes(heads.signed(head._replace(synced=6), signer))
    for changed, words in [
        ([*rows[:6], bytes(3000)], "could explain it"),
        ([*rows[:7], bytes(len(rows[7])), *rows[8:]], "could explain it"),
        (rows[:5], "does not explain it"),
    ]:
        put(log, changed)
        assert words in verify(tmp_path).problems[0].message


def test_nothing_in_a_log_can_be_made_into_an_earlier_head(tmp_path):
    rows = lines_of(log := write(tmp_path))
    old = json.loads(log.with_suffix(".head").read_bytes())
    write(tmp_path, attempt="b")
    assert old["sig"].encode() not in log.read_bytes()

    put(log, rows)
    borrowed = json.dumps({**old, "sig": json.loads(rows[-1])["sig"]}, separators=(",", ":"))
    log.with_suffix(".head").write_text(borrowed.ljust(511) + "\n")
    assert first_problem(verify(tmp_path)) == ("head", None)


@pytest.mark.parametrize("records", [0, 7])
@pytest.mark.parametrize("restart", [False, True])
def test_a_head_under_another_key_does_not_cover_a_cut(log, records, restart):
    put(log, rows := lines_of(log)[:7])
    forger, size = Signer.fresh(), log.stat().st_size if records else 0
    head = heads.Head(log.name, "a", records, size, 0, json.loads(rows[-1])["hash"], forger.public)
    log.with_suffix(".head").write_bytes(heads.signed(head, forger))
    if restart:
        write(log.parent, attempt="b")
    assert first_problem(verify(log.parent)) == ("head", None)


def test_every_attempt_must_be_signed_by_a_key_that_was_given(tmp_path):
    ours, other = Signer.fresh(), Signer.fresh()
    write(tmp_path, signer=ours)
    result = verify(tmp_path, [ours.public])
    assert (result.ok, result.signer_checked) == (True, True)
    assert "signer was checked" in result.summary

    write(tmp_path, signer=other, attempt="b")
    result = verify(tmp_path)
    assert (result.ok, result.signer_checked) == (True, False)
    assert "unauthenticated" in result.summary
    assert first_problem(verify(tmp_path, [ours.public])) == ("signer", 10)
    assert verify(tmp_path, [ours.public, other.public]).ok


def test_a_record_after_the_end_fails_though_it_is_signed(tmp_path):
    rows = lines_of(log := write(tmp_path, signer=(signer := Signer.fresh())))
    forge(log, [*rows[:-2], rows[-1], rows[-2]], signer)
    assert first_problem(verify(tmp_path)) == ("order", 9)


def test_a_renamed_log_fails(log):
    log.with_suffix(".head").rename(log.with_name("audit-rank1.head"))
    log.rename(log.with_name("audit-rank1.jsonl"))
    assert first_problem(verify(log.parent)) == ("renamed", 0)


def test_a_copy_of_the_folder_verifies(log, tmp_path_factory):
    assert verify(shutil.copytree(log.parent, tmp_path_factory.mktemp("copy") / "run")).status == "intact"


@pytest.mark.parametrize(("name", "words"), [("", "no audit log"), ("absent", "No such file")])
def test_a_folder_without_a_log_is_the_callers_mistake(tmp_path, name, words):
    with pytest.raises(ConfigError, match=words):
        verify(tmp_path / name)
