"""What a worker refuses of a server, and a server of a worker."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import gradward
from gradward._server.coordination.authorizer import Peer
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.identity import Identity
from gradward._server.protocol.wire import Header, encode
from gradward._server.secure_aggregation.fixed_point import decode
from gradward._server.secure_aggregation.keys import KeyVerifier, MaskKey, SignedKey
from tests.server.coordination.bench import _authority, credentials
from tests.server.identity.parts import Foreign
from tests.server.secure_aggregation.bench import MaskedBench

ROW = torch.arange(16.0)


def told(worker, change=lambda group: group, **fields):
    """Assign the worker its group again, on the terms that a hostile server might give."""
    masking = worker.header.fields["masking"]
    masking = masking | {"group": change(dict(masking["group"]))}
    worker.masker.accept_assignment(Header(encode(**worker.header.fields | {"masking": masking} | fields)))


def forgeries(bench, folder):
    run, key, real = bench.job.run, MaskKey().public, bench.collector.signed_keys["w1"]
    yield replace(real, key=key.hex())
    yield SignedKey.sign(credentials("w1", "worker"), "another run", key)
    yield SignedKey.sign(credentials("w2", "worker"), run, key)
    yield SignedKey.sign(Authority.init(folder / "ca").issue("w1", "worker", folder / "w1"), run, key)
    yield SignedKey.sign(credentials("w1", "worker"), run, bytes(32))
    yield replace(real, chain="\ud800")
    yield replace(real, signature="zz")


def test_a_key_that_its_worker_did_not_sign_is_refused_on_both_sides(tmp_path):
    bench = MaskedBench(3)
    for step, card in enumerate(forgeries(bench, tmp_path)):
        told(bench.workers["w0"], lambda group, card=card: group | {"w1": asdict(card)}, step=step)
        submission = bench.workers["w0"].wrap(ROW)
        assert (submission.fields, submission.body) == ({"withheld": "cards"}, ())
        with pytest.raises(gradward.RefusedError, match=f"masking key of 'w1'|{bench.job.run}"):
            bench.call("w1", encode(op="card", run=bench.job.run, card=asdict(card)))
    told(bench.workers["w0"], step=99)
    assert bench.workers["w0"].wrap(ROW).body


def test_a_signed_key_holds_only_under_the_certificate_in_it(tmp_path):
    bench, renewed = MaskedBench(3), _authority()[0].issue("w1", "worker", tmp_path / "w1")
    peer, job = Peer(renewed.chain_pem, "192.0.2.1:1"), bench.job
    with pytest.raises(gradward.RefusedError, match=job.run):
        bench.handler.answer(
            peer, Header(bench.header(bytes=None, card=bench.collector.signed_keys["w1"].digest))
        )
    card = bench.workers["w1"].masker.signed_key(renewed)
    bench.handler.answer(peer, Header(encode(op="card", run=job.run, card=asdict(card))))
    submission = bench.workers["w1"].wrap(ROW)
    exchange = bench.handler.answer(peer, Header(bench.header(**submission.fields, card=card.digest)))
    bench.handler.feed(exchange, submission.body[0].numpy().tobytes())
    assert bench.step({"w0": ROW, "w2": ROW}).tolist() == ROW.tolist()


def test_a_worker_whose_signed_key_is_refused_loses_its_group():
    bench = MaskedBench(10)
    bench.collector.signed_keys["w1"] = replace(bench.collector.signed_keys["w1"], signature="00")
    bench.workers["w1"].masker.signed_key = lambda _: bench.collector.signed_keys["w1"]
    bench.step(bench.rows())
    for _ in range(16):
        bench.wait()
        bench.step(bench.rows())
    assert len(bench.kinds("short_step", "void_step")) <= 4


def test_a_group_member_on_the_workers_own_revocation_list_is_refused(tmp_path):
    bench, authority = MaskedBench(3), _authority()[0]
    stolen = authority.issue("thief", "worker", tmp_path / "thief")
    authority.revoke("thief")
    worker = bench.workers["w0"]
    worker.credentials = authority.issue("w0", "worker", tmp_path / "w0")
    worker.masker.signed_key(worker.credentials)
    told(
        worker,
        lambda group: group | {"thief": asdict(SignedKey.sign(stolen, bench.job.run, MaskKey().public))},
    )
    assert worker.wrap(ROW).fields == {"withheld": "cards"}


def test_a_worker_refuses_small_groups_and_plain_gradients():
    worker = MaskedBench(3).workers["w0"]
    with pytest.raises(gradward.RefusedError, match="groups of 2 or more, and the server has groups of 1"):
        told(worker, lambda group: {"w0": group["w0"]})
    worker.masker.least = 4
    for fields, words in ({}, "has groups of 3"), ({"masking": None}, "asks for plain gradients"):
        with pytest.raises(gradward.RefusedError, match=words):
            told(worker, **fields)
        assert worker.wrap(ROW) is None


def test_no_mask_is_used_twice():
    worker = MaskedBench(3).workers["w0"]
    first = worker.wrap(ROW).body[0]
    told(worker)
    assert worker.wrap(ROW + 1).fields == {"withheld": "repeat"}
    told(worker, step=1)
    assert (worker.wrap(ROW).body[0] != first).float().mean() > 0.8


def test_masks_cancel_only_among_workers_that_got_the_same_model():
    bench = MaskedBench(3)

    def opened(step):
        for worker in bench.workers.values():
            told(worker, step=step)
        rows = [worker.wrap(ROW).body[0].numpy().view("<u4") for worker in bench.workers.values()]
        return decode(rows, [16], [8])

    assert opened(1).peaks == [15]
    bench.workers["w2"].model.values.data[0] += 1e-6
    assert opened(2) is None


@pytest.mark.parametrize(
    "masking",
    [
        {"group": []},
        {"group": {"a": 1, "b": 2}},
        {"exponents": [81]},
        {"exponents": [1.0]},
        {"exponents": []},
    ],
)
def test_malformed_terms_are_refused(masking):
    worker = MaskedBench(3).workers["w0"]
    with pytest.raises(gradward.RefusedError, match="malformed"):
        told(worker, masking=worker.header.fields["masking"] | masking)


def test_the_server_takes_no_plain_row_and_no_long_signed_key():
    bench = MaskedBench(3)
    card = bench.collector.signed_keys["w0"]
    for frame, reason in (
        (bench.header(bytes=None), "card"),
        (bench.header(card=card.digest), "malformed"),
        (bench.header(card=card.digest, bytes=None, withheld="tired"), "malformed"),
        *(
            (bench.header(card=card.digest, bytes=None, withheld="repeat", sent_to=each), "malformed")
            for each in ([], {}, {"group": ["w1", "w2"], "same_model": True}, {"group": ["w0", 1]})
        ),
        (encode(op="card", run=bench.job.run, card=asdict(card) | {"chain": card.chain * 30}), "malformed"),
    ):
        with pytest.raises(gradward.RefusedError) as caught:
            bench.call("w0", frame)
        assert caught.value.reason == reason
    assert not bench.job.inbox.uploads


@pytest.mark.parametrize("role", ["server", "operator"])
def test_only_a_worker_is_a_group_member(role):
    worker, card = MaskedBench(3).workers["w0"], credentials(f"the-{role}", role)
    card = asdict(SignedKey.sign(card, worker.masker.run, MaskKey().public))
    told(worker, lambda group: group | {f"the-{role}": card})
    assert worker.wrap(ROW).fields == {"withheld": "cards"}


def test_an_rsa_key_under_another_cas_intermediate_signs_a_masking_key(tmp_path):
    issuer = Foreign(tmp_path / "issuer", above=Foreign(tmp_path / "root"))
    own, key = Credentials.load(issuer.issue(tmp_path / "a", "/CN=a", kind="rsa")), MaskKey().public
    assert KeyVerifier(own.ca_pem, Identity.of).verify(SignedKey.sign(own, "run", key), "a", "run") == (
        own.identity,
        key,
    )


def test_a_signed_key_of_version_1_still_verifies():
    golden = json.loads((Path(__file__).parent / "golden" / "card-v1.json").read_text())
    reader = KeyVerifier(golden["ca"].encode(), Identity.of)
    assert reader.verify(SignedKey.read(golden["card"]), "a", "run")[1].hex() == golden["card"]["key"]
