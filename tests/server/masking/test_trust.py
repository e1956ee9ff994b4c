"""What a worker refuses of a server, and a server of a worker."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import gradward
from gradward._server.identity import Authority, Credentials, Identity
from gradward._server.masking.fixed_point import decode
from gradward._server.masking.masks import MaskKey
from gradward._server.protocol.gate import Peer
from gradward._server.protocol.masked.cards import Card, CardReader
from gradward._server.protocol.wire import Head, encode
from tests.server.identity.parts import Foreign
from tests.server.masking.table import Table
from tests.server.protocol.bench import _authority, credentials

ROW = torch.arange(16.0)


def told(player, change=lambda group: group, **fields):
    """Seat the player again, on the terms that a hostile server might give."""
    masking = player.head.fields["masking"]
    masking = masking | {"group": change(dict(masking["group"]))}
    player.masker.sit(Head(encode(**player.head.fields | {"masking": masking} | fields)))


def forgeries(table, folder):
    run, key, real = table.job.run, MaskKey().public, table.job.cards["w1"]
    yield replace(real, key=key.hex())
    yield Card.sign(credentials("w1", "worker"), "another run", key)
    yield Card.sign(credentials("w2", "worker"), run, key)
    yield Card.sign(Authority.init(folder / "ca").issue("w1", "worker", folder / "w1"), run, key)
    yield Card.sign(credentials("w1", "worker"), run, bytes(32))
    yield replace(real, chain="\ud800")
    yield replace(real, signature="zz")


def test_a_key_that_its_worker_did_not_sign_is_refused_on_both_sides(tmp_path):
    table = Table(3)
    for step, card in enumerate(forgeries(table, tmp_path)):
        told(table.players["w0"], lambda group, card=card: group | {"w1": asdict(card)}, step=step)
        parcel = table.players["w0"].wrap(ROW)
        assert (parcel.fields, parcel.body) == ({"withheld": "cards"}, ())
        with pytest.raises(gradward.RefusedError, match=f"masking key of 'w1'|{table.job.run}"):
            table.call("w1", encode(op="card", run=table.job.run, card=asdict(card)))
    told(table.players["w0"], step=99)
    assert table.players["w0"].wrap(ROW).body


def test_a_card_holds_only_under_the_certificate_in_it(tmp_path):
    table, renewed = Table(3), _authority()[0].issue("w1", "worker", tmp_path / "w1")
    peer, job = Peer(renewed.chain_pem, "192.0.2.1:1"), table.job
    with pytest.raises(gradward.RefusedError, match=job.run):
        table.desk.answer(peer, Head(table.head(bytes=None, card=job.cards["w1"].digest)))
    card = table.players["w1"].masker.card(renewed)
    table.desk.answer(peer, Head(encode(op="card", run=job.run, card=asdict(card))))
    parcel = table.players["w1"].wrap(ROW)
    exchange = table.desk.answer(peer, Head(table.head(**parcel.fields, card=card.digest)))
    table.desk.feed(exchange, parcel.body[0].numpy().tobytes())
    assert table.step({"w0": ROW, "w2": ROW}).tolist() == ROW.tolist()


def test_a_worker_whose_card_its_mates_refuse_loses_its_seat():
    table = Table(10)
    table.job.cards["w1"] = replace(table.job.cards["w1"], signature="00")
    table.players["w1"].masker.card = lambda _: table.job.cards["w1"]
    table.step(table.rows())
    for _ in range(16):
        table.wait()
        table.step(table.rows())
    assert len(table.kinds("short_step", "void_step")) <= 4


def test_a_mate_on_the_workers_own_revocation_list_is_refused(tmp_path):
    table, authority = Table(3), _authority()[0]
    stolen = authority.issue("thief", "worker", tmp_path / "thief")
    authority.revoke("thief")
    player = table.players["w0"]
    player.credentials = authority.issue("w0", "worker", tmp_path / "w0")
    player.masker.card(player.credentials)
    told(player, lambda group: group | {"thief": asdict(Card.sign(stolen, table.job.run, MaskKey().public))})
    assert player.wrap(ROW).fields == {"withheld": "cards"}


def test_a_worker_refuses_small_groups_and_plain_gradients():
    player = Table(3).players["w0"]
    with pytest.raises(gradward.RefusedError, match="groups of 2 or more, and the server has groups of 1"):
        told(player, lambda group: {"w0": group["w0"]})
    player.masker.least = 4
    for fields, words in ({}, "has groups of 3"), ({"masking": None}, "asks for plain gradients"):
        with pytest.raises(gradward.RefusedError, match=words):
            told(player, **fields)
        assert player.wrap(ROW) is None


def test_no_mask_is_used_twice():
    player = Table(3).players["w0"]
    first = player.wrap(ROW).body[0]
    told(player)
    assert player.wrap(ROW + 1).fields == {"withheld": "repeat"}
    told(player, step=1)
    assert (player.wrap(ROW).body[0] != first).float().mean() > 0.8


def test_masks_cancel_only_among_workers_that_got_the_same_model():
    table = Table(3)

    def opened(step):
        for player in table.players.values():
            told(player, step=step)
        rows = [player.wrap(ROW).body[0].numpy().view("<u4") for player in table.players.values()]
        return decode(rows, [16], [8])

    assert opened(1).peaks == [15]
    table.players["w2"].model.values.data[0] += 1e-6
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
    player = Table(3).players["w0"]
    with pytest.raises(gradward.RefusedError, match="malformed"):
        told(player, masking=player.head.fields["masking"] | masking)


def test_the_server_takes_no_plain_row_and_no_long_card():
    table = Table(3)
    card = table.job.cards["w0"]
    for frame, reason in (
        (table.head(bytes=None), "card"),
        (table.head(card=card.digest), "malformed"),
        (table.head(card=card.digest, bytes=None, withheld="tired"), "malformed"),
        *(
            (table.head(card=card.digest, bytes=None, withheld="repeat", sent_to=each), "malformed")
            for each in ([], {}, {"group": ["w1", "w2"], "same_model": True}, {"group": ["w0", 1]})
        ),
        (encode(op="card", run=table.job.run, card=asdict(card) | {"chain": card.chain * 30}), "malformed"),
    ):
        with pytest.raises(gradward.RefusedError) as caught:
            table.call("w0", frame)
        assert caught.value.reason == reason
    assert not table.job.inbox.uploads


@pytest.mark.parametrize("role", ["server", "operator"])
def test_only_a_worker_is_a_mate(role):
    player, card = Table(3).players["w0"], credentials(f"the-{role}", role)
    card = asdict(Card.sign(card, player.masker.run, MaskKey().public))
    told(player, lambda group: group | {f"the-{role}": card})
    assert player.wrap(ROW).fields == {"withheld": "cards"}


def test_an_rsa_key_under_another_cas_intermediate_signs_a_card(tmp_path):
    issuer = Foreign(tmp_path / "issuer", above=Foreign(tmp_path / "root"))
    own, key = Credentials.load(issuer.issue(tmp_path / "a", "/CN=a", kind="rsa")), MaskKey().public
    assert CardReader(own.ca_pem, Identity.of).verify(Card.sign(own, "run", key), "a", "run") == (
        own.identity,
        key,
    )


def test_a_card_of_version_1_still_verifies():
    golden = json.loads((Path(__file__).parent / "golden" / "card-v1.json").read_text())
    reader = CardReader(golden["ca"].encode(), Identity.of)
    assert reader.verify(Card.read(golden["card"]), "a", "run")[1].hex() == golden["card"]["key"]
