"""Files that version 1 wrote. Every later release must read them, so they are never written again."""

import json
import shutil
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_public_key

from gradward._base.signing import Signer
from gradward._evidence import verify
from gradward._evidence.audit.rotation import read
from tests.evidence.audit.logs import lines_of, rechained, write

GOLDEN = Path(__file__).with_name("golden")
RUN, HEADS = GOLDEN / "run-v1", GOLDEN / "heads-v1"
PRIVATE, PUBLIC = GOLDEN / "test-key-v1", GOLDEN / "test-key-v1.pub"


def test_the_log_verifies_against_its_key_and_its_kept_heads():
    result = verify(RUN, [PUBLIC], [HEADS])
    assert (result.status, result.signer_checked, result.notes) == ("intact", True, ())
    assert result.heads_checked == len(lines_of(HEADS / "audit.heads"))
    records = list(read(RUN / "audit.jsonl"))
    assert [record["kind"] for record in records] == ["start", "step", "named", "end", "start", "step", "end"]
    assert (records[2]["workers"], records[2]["data"]) == (["é"], {"score": "NaN"})


def test_a_job_goes_on_from_it_with_the_same_key(tmp_path):
    run, heads = (shutil.copytree(one, tmp_path / one.name) for one in (RUN, HEADS))
    write(run, [], signer=Signer.load(PRIVATE), attempt="c", heads_dir=heads)
    result = verify(run, [PUBLIC], [heads])
    assert (result.status, result.logs[0].records, result.notes) == ("intact", 9, ())


def test_a_rotated_log_verifies_whole_and_without_its_older_file(tmp_path):
    run = shutil.copytree(GOLDEN / "parts-v1", tmp_path / "run")
    assert verify(run, [PUBLIC]).verdict == "intact"
    (run / "audit.jsonl.1").unlink()
    assert verify(run, [PUBLIC], allow_missing=True).logs[0].missing == 3
    kinds = [record["kind"] for record in read(run / "audit.jsonl")]
    assert kinds == ["start", "named", "continued", "checkpoint", "end"]


def test_hashes_and_signatures_are_as_the_manual_defines_them():
    rows, key = lines_of(RUN / "audit.jsonl"), load_pem_public_key(PUBLIC.read_bytes())
    assert rechained(rows, Signer.load(PRIVATE)) == rows
    for head in lines_of(RUN / "audit.head") + lines_of(HEADS / "audit.heads"):
        fields = json.loads(head)
        key.verify(bytes.fromhex(fields["sig"]), b"gradward head 1\n" + head.partition(b',"sig"')[0])
        covered = rows[: fields["records"]]
        assert (fields["bytes"], fields["hash"]) == (sum(map(len, covered)), json.loads(covered[-1])["hash"])
