"""The signed rounds, in memory, against two liars among five that pick their moment."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gradward._distributed.modes.verified.agreement import Agreement, MessageSigner

N, HONEST = 5, 3
KEYS = [Ed25519PrivateKey.generate() for _ in range(N)]
SIGNERS = [MessageSigner(r, KEYS[r], [key.public_key().public_bytes_raw() for key in KEYS]) for r in range(N)]


def signed(value, signers, instance=1):
    chain = b""
    for rank in signers:
        chain = SIGNERS[rank].sign(instance, value, chain)
    return value + chain


def hold(call, whispers):
    """`whispers[round, receiver]` is what liar 4 sends. The liars are otherwise silent."""
    sent, barrier = {}, threading.Barrier(HONEST, timeout=30)

    def rank(me):
        rounds = itertools.count(1)

        def post(mine):
            now = next(rounds)
            sent[now, me] = mine
            barrier.wait()
            lies = b"", whispers.get((now, me), b"")
            return [*(sent[now, r] for r in range(HONEST)), *(lie.ljust(len(mine), b"\0") for lie in lies)]

        return call(Agreement(me, N, SIGNERS[me], post), me)

    with ThreadPoolExecutor(HONEST) as pool:
        return list(pool.map(rank, range(HONEST)))


@pytest.mark.parametrize(
    ("now", "signers", "instance", "heard"),
    [
        (1, [4], 1, {4}),
        (2, [3, 4], 1, {3}),
        (2, [4], 1, set()),
        (3, [3, 4], 1, set()),
        (3, [3, 4, 3], 1, set()),
        (1, [4], 0, set()),
    ],
)
def test_an_objection_shown_to_one_rank_reaches_all_or_none(now, signers, instance, heard):
    whispers = {(now, 0): signed(b"nope", signers, instance)}
    assert hold(lambda agreement, _: agreement.find_dissenters(b"view"), whispers) == [heard] * HONEST


def test_signatures_hold_only_in_the_order_in_which_they_were_given():
    chain = signed(b"nope", [4, 1, 3])[4:]
    links = [chain[at : at + MessageSigner.size(1)] for at in range(0, len(chain), MessageSigner.size(1))]
    orders = [order for count in (1, 2, 3) for order in itertools.permutations(links, count)]
    valid = [signers for order in orders if (signers := SIGNERS[0].signers(1, b"nope", b"".join(order)))]
    assert valid == [[4], [4, 1], [4, 1, 3]]


def test_a_rank_that_copies_anothers_key_cannot_use_its_signatures():
    keys = [KEYS[r].public_key().public_bytes_raw() for r in (0, 1, 1)]
    chain = MessageSigner(1, KEYS[1], keys).sign(1, b"view")
    reader = MessageSigner(0, KEYS[0], keys)
    assert (reader.signers(1, b"view", chain), reader.signers(1, b"view", b"\3" + chain[1:])) == ([1], [])


@pytest.mark.parametrize(
    ("whispers", "value"),
    [
        ({(1, 0): signed(b"\4a", [4])}, b"a"),
        ({(1, 0): signed(b"\4a", [4]), (1, 1): signed(b"\4b", [4])}, None),
        ({(1, 0): signed(b"\4a", [4]), (2, 1): signed(b"\4b", [4, 3])}, None),
        ({(1, 0): signed(b"\4a", [4]), (3, 1): signed(b"\4b", [4, 3])}, b"a"),
        ({(2, 1): signed(b"\0x", [4, 3])}, None),
    ],
)
def test_all_get_the_same_declarations(whispers, value):
    heard = hold(lambda agreement, me: agreement.broadcast(bytes([me])), whispers)
    assert heard == [[b"\0", b"\1", b"\2", None, value]] * HONEST
