import base64
import hashlib
import json
import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from gradward._base.signing import Signer, load_public
from gradward._data.provenance.envelope import MAX_BYTES, RejectedManifest, preamble, seal
from gradward._data.provenance.manifest import Origin, Step, read_manifest, statement
from tests.data.provenance.trees import Tree

GOLDEN = Path(__file__).parent / "golden"
GOLDEN_KEY = Path(__file__).parents[2] / "evidence" / "audit" / "golden" / "test-key-v1"
DIGEST = hashlib.sha256(b"x").hexdigest()
FILES = dict.fromkeys(["cat/1.jpg", "caf\u00e9.txt", "caf\udce9.txt"], DIGEST)
ORIGIN = Origin(
    "folder", "camera 7", "2026-01-02T03:04:05Z", 2, "ab" * 32, (Step("crop", DIGEST),), ("*.log",), ("a b",)
)


@pytest.fixture
def tree(tmp_path):
    tree = Tree.of(tmp_path, {"a": b"x", b"\xff": b"x"})
    tree.sign()
    return tree


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_is_read_and_the_latest_is_written(version):
    signer = Signer.load(GOLDEN_KEY)
    assert seal(statement(ORIGIN, FILES), signer) == (GOLDEN / "manifest-v2.json").read_bytes()
    manifest = read_manifest(GOLDEN / f"manifest-v{version}.json", [signer.public])
    assert manifest.format == version
    assert (manifest.origin, manifest.files) == (ORIGIN, FILES)


def test_the_preamble_fits_the_test_vector_of_dsse():
    assert preamble("http://example.com/HelloWorld", 11) == b"DSSEv1 29 http://example.com/HelloWorld 11 "


def test_the_envelope_verifies_without_gradward(tree):
    envelope = json.loads(tree.manifest.read_bytes())
    payload = base64.b64decode(envelope["payload"], validate=True)
    assert envelope["payloadType"] == "application/vnd.in-toto+json"
    load_pem_public_key(tree.public.read_bytes()).verify(
        base64.b64decode(envelope["signatures"][0]["sig"]),
        b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload),
    )
    assert tree.statement()["_type"] == "https://in-toto.io/Statement/v1"
    digest = {"sha256": DIGEST}
    assert tree.statement()["subject"] == [
        {"name": "a", "digest": digest},
        {"uri": "file:%FF", "digest": digest},
    ]


def test_what_the_standards_allow_is_accepted(tree):
    found = tree.statement() | {"comment": "???>>>" * 3}
    found["subject"][0] = {"digest": {"sha512": "0", "sha256": DIGEST}, "name": "a", "size": 10**30}
    tree.reseal(found)
    envelope = json.loads(tree.manifest.read_bytes())
    envelope["payload"] = base64.urlsafe_b64encode(base64.b64decode(envelope["payload"])).decode()
    assert "_" in envelope["payload"]
    envelope["signatures"] = [{"keyid": "other", "sig": "AAAA"}, {"sig": envelope["signatures"][0]["sig"]}]
    tree.manifest.write_text(json.dumps(envelope | {"more": 1}, indent=2), "utf-8-sig", newline="\r\n")
    tree.verify()


def test_no_changed_byte_gives_other_content(tree):
    whole, keys = tree.manifest.read_bytes(), [load_public(tree.public)]
    padded = {at - 1 for at, byte in enumerate(whole) if byte == ord("=")}  # Their last bits carry nothing.
    hint = range(whole.index(b"keyid"), whole.index(b"keyid") + 5)  # DSSE ignores unknown fields.
    for at in sorted(set(range(0, len(whole), 3)) - padded - set(hint)):
        tree.manifest.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(RejectedManifest):
            read_manifest(tree.manifest, keys)


@pytest.mark.parametrize(
    "name",
    ["../x", "a/../../x", "/etc/x", "a//b", "./a", "a/", "", "a\0", "e\u0301", "\ud800", "x" * 5000, 7],
)
def test_a_signed_path_must_stay_inside(tree, name):
    tree.reseal(tree.statement() | {"subject": [{"name": name, "digest": {"sha256": DIGEST}}]})
    assert "not a plain path" in tree.verify(code=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subject": [{"uri": "file:%2E%2E/x", "digest": {"sha256": DIGEST}}]}, "not a plain path"),
        ({"subject": [{"name": "a", "digest": {"sha256": DIGEST}}] * 2}, "twice"),
        ({"subject": [{"name": "a", "digest": {"sha256": "00"}}]}, "no SHA-256"),
        ({"subject": [{"name": "a", "digest": {"md5": "00"}}]}, "missing"),
        ({"subject": []}, "0 files"),
        ({"subject": [None]}, "wrong type"),
        ({"predicate": []}, "wrong type"),
        ({"predicateType": "https://slsa.dev/provenance/v1"}, "another kind"),
    ],
)
def test_a_signed_statement_must_be_sound(tree, change, message):
    tree.reseal(tree.statement() | change)
    assert message in tree.verify(code=1)


def test_a_later_format_asks_for_an_upgrade(tree):
    tree.reseal(tree.statement() | {"predicateType": "urn:gradward:manifest:v3"})
    assert "Upgrade" in tree.verify(code=2)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"\x80\x04pickle",
        b'["payload"]',
        b'{"payload":' + b"[" * 10**5,
        b'["payload"' + b",0" * 10**4 + b"]",
    ],
    ids=range(5),
)
def test_other_files_are_no_manifests(tree, text):
    tree.manifest.write_bytes(text)
    assert tree.verify("--json", code=1)["status"] == "invalid"


def test_a_huge_file_and_a_pipe_are_refused_unread(tree):
    os.truncate(tree.manifest, MAX_BYTES + 1)
    assert "over the limit" in tree.verify(code=1)
    tree.manifest.unlink()
    os.mkfifo(tree.manifest)
    assert "no manifest file" in tree.verify(code=2)
