"""A recorded exchange of version 1 passes; whatever else is sent is refused, and raises nothing else."""

import contextlib
import datetime
import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from gradward._base.errors import RefusedError
from gradward._server.attestation.messages import Challenge
from gradward._server.attestation.policy import Policy, attester_for

GOLDEN = Path(__file__).with_name("golden")
RECORD = json.loads((GOLDEN / "exchange-v1.json").read_text())
VERIFIER = Policy.from_table(RECORD["policy"], GOLDEN).verifier
WORD = Policy.from_table(
    {"kind": "self-reported"} | {part: RECORD["policy"][part] for part in ("code", "packages")}, GOLDEN
).verifier
CERTIFICATE, OFFER, EVIDENCE = bytes.fromhex(RECORD["certificate"]), RECORD["offer"], RECORD["evidence"]
PRIVATE = {key: bytes.fromhex(value) for key, value in RECORD["kept"].items()}
CHALLENGE = Challenge(
    RECORD["challenge"], "ann", *(bytes.fromhex(EVIDENCE[key]) for key in ("nonce", "holder")), PRIVATE
)
NOW = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)

ODD = [
    None,
    True,
    1.0,
    float("nan"),
    10**5000,
    "",
    "0",
    "zz",
    "\ud800",
    "00" * 2**20,
    b"",
    {},
    [],
    [[]],
    [None],
    [""] * 999,
]
ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats() | st.binary(max_size=40).map(bytes.hex),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(sorted(EVIDENCE)), inner, max_size=3)
    ),
    max_leaves=4,
)
QUICK = settings(max_examples=100, derandomize=True, database=None, deadline=None)


def challenge(offer, certificate=CERTIFICATE):
    return VERIFIER.challenge("ann", certificate, offer, NOW)


def verify(evidence):
    return VERIFIER.verify(CHALLENGE, CERTIFICATE, evidence)


def flipped(text):
    data = bytes.fromhex(text)
    for at in range(len(data)):
        yield (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]).hex()


def test_the_recorded_exchange_passes():
    assert (
        challenge(OFFER).private["machine"].decode()
        == verify(EVIDENCE).machine
        == RECORD["policy"]["machines"]["ann"]
    )
    assert challenge(OFFER).message.keys() == RECORD["challenge"].keys()


@pytest.mark.parametrize("key", ["quote", "signature", "secret", "nonce", "holder", "code", "packages"])
def test_every_byte_of_the_evidence_counts(key):
    for value in [*flipped(EVIDENCE[key]), EVIDENCE[key][:-2], EVIDENCE[key] + "00"]:
        with pytest.raises(RefusedError):
            verify(EVIDENCE | {key: value})


def test_no_damage_to_a_certificate_yields_another_machine():
    machines = set()
    for value in flipped(OFFER["chain"][0]):
        with contextlib.suppress(RefusedError):  # A few bytes are outside what is signed.
            machines.add(challenge(OFFER | {"chain": [value]}).private["machine"])
    assert machines == {PRIVATE["machine"]}


def test_odd_values_are_refused_in_every_field_and_briefly():
    for read, message in ((challenge, OFFER), (verify, EVIDENCE)):
        for value in ODD:
            for sent in [
                value,
                *(message | {key: value} for key in message if (key, value) != ("changed", [])),
            ]:
                with pytest.raises(RefusedError) as refusal:
                    read(sent)
                assert len(str(refusal.value)) < 500
    with pytest.raises(RefusedError, match="certificate cannot be read"):
        challenge(OFFER, CERTIFICATE[:-1])


def test_a_worker_refuses_an_odd_challenge_before_it_touches_the_tpm(code):
    attester = attester_for("tpm", code=code, tpm=str(code / "no-tpm"))
    changes = [{"pcrs": value} for value in (["0 -x"], [23], [-1], [True], [7, 0], None)]
    for change in [*changes, {"nonce": ""}, {"seed": "00" * 9999}, {"credential": 1}, {"version": 2}]:
        with pytest.raises(RefusedError, match="malformed"):
            attester.answer(RECORD["challenge"] | change, CERTIFICATE)


@QUICK
@given(st.sampled_from(sorted(EVIDENCE | OFFER)), ANYTHING)
def test_any_field_passes_as_before_or_is_refused(key, value):
    with contextlib.suppress(RefusedError):
        assert challenge(OFFER | {key: value}).private["key"] == PRIVATE["key"]
    for verifier, kind in ((VERIFIER, "tpm"), (WORD, "self-reported")):
        with contextlib.suppress(RefusedError):
            attested = verifier.verify(CHALLENGE, CERTIFICATE, EVIDENCE | {"kind": kind} | {key: value})
            assert attested.measurement == f"{EVIDENCE['code']}:{EVIDENCE['packages']}"


@QUICK
@given(st.integers(0, 700), st.integers(0, 8), st.binary(max_size=8))
def test_any_splice_of_an_offer_passes_as_before_or_is_refused(at, cut, new):
    def spliced(text):
        start = 2 * at % len(text)
        return text[:start] + new.hex() + text[start + 2 * cut :]

    for change in ({"key": spliced(OFFER["key"])}, {"chain": [*OFFER["chain"], spliced(OFFER["chain"][0])]}):
        with contextlib.suppress(RefusedError):
            assert challenge(OFFER | change).private["machine"] == PRIVATE["machine"]
