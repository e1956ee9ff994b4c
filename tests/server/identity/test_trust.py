import pytest

from gradward import ConfigError
from gradward._server.identity.authority import Authority
from gradward._server.identity.trust import Trust
from tests.server.identity.parts import calling, days, reason, serving


@pytest.fixture
def trust(authority):
    return Trust(authority.ca_pem, authority.crl_path)


def test_dates_are_checked_each_time(worker):
    trust = Trust(worker.ca_pem, None)
    assert trust.check(worker.chain_pem) == trust.check(worker.identity.der) == worker.identity
    assert reason(trust.check, worker.chain_pem, worker.identity.not_after) == "expired"
    assert reason(trust.check, worker.chain_pem, days(-1)) == "not_yet_valid"
    assert trust.trouble is None


def test_revocation_reaches_a_connection_that_is_already_open(authority, server, worker, trust, tmp_path):
    with serving(server, trust) as port, calling(port, worker) as first:
        assert first() == "w1"
        with calling(port, authority.issue("late", "worker", tmp_path / "late")) as second:
            assert second() == "late"
            Authority.open(authority.folder).revoke("w1")
            assert (first(), second()) == ("revoked", "late")


def test_a_revoked_certificate_is_not_told_to_renew(authority, worker, trust):
    authority.revoke("w1")
    assert reason(trust.check, worker.chain_pem, days(30)) == "revoked"


def test_a_list_is_read_only_when_it_changes(worker, trust, monkeypatch):
    monkeypatch.setattr("gradward._server.identity.trust.read_revocations", None)
    assert trust.check(worker.chain_pem).name == "w1"


def forged(data):
    at = data.index(b"\n-----END") - 20
    at -= data[at] == ord("\n")
    return data[:at] + (b"B" if data[at : at + 1] == b"A" else b"A") + data[at + 1 :]


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("missing", "Cannot read"),
        ("empty", "holds no revocation list"),
        ("cut", "holds no revocation list"),
        ("a certificate", "holds no revocation list"),
        ("forged", "not signed by a trusted CA"),
        ("another CA's", "not signed by a trusted CA"),
        ("older", "is older than"),
    ],
)
def test_a_bad_list_is_refused_at_the_start_and_survived_later(
    authority, worker, server, tmp_path, fault, said
):
    file, other = tmp_path / "copy.pem", Authority.init(tmp_path / "other")
    older = authority.crl_path.read_bytes()
    authority.revoke("w1")
    file.write_bytes(good := authority.crl_path.read_bytes())
    trust = Trust(authority.ca_pem, file)
    bad = {
        "empty": b"",
        "cut": good[:-60],
        "a certificate": authority.ca_pem,
        "forged": forged(good),
        "another CA's": other.crl_path.read_bytes() + other.ca_pem,
        "older": older,
    }
    file.unlink() if fault == "missing" else file.write_bytes(bad[fault])
    assert reason(trust.check, worker.chain_pem) == "revoked"
    assert trust.check(server.chain_pem).name == "hub"
    assert said in trust.trouble
    if fault != "older":
        with pytest.raises(ConfigError, match=said):
            Trust(authority.ca_pem, file)

    authority.revoke("hub")
    file.write_bytes(authority.crl_path.read_bytes())
    assert trust.trouble is None
    assert reason(trust.check, server.chain_pem) == "revoked"


def test_a_ca_without_a_list_is_reported_and_two_lists_share_a_file(authority, server, worker, tmp_path):
    other = Authority.init(tmp_path / "other")
    guest, file = other.issue("guest", "worker", tmp_path / "guest"), server.crl_path
    (server.folder / "ca.pem").write_bytes(roots := authority.ca_pem + other.ca_pem)
    trust = Trust(roots, file)
    trust.check(guest.chain_pem)
    assert "no list from the CA that issued the certificate of guest" in trust.trouble
    other.revoke("guest")
    file.write_bytes(file.read_bytes() + other.crl_path.read_bytes())
    assert (reason(trust.check, guest.chain_pem), trust.trouble) == ("revoked", None)

    authority.revoke("w1")
    authority.deliver(authority.renew(server.chain_pem), server.folder)
    again = Trust(server.refreshed().ca_pem, file)
    assert {reason(again.check, each.chain_pem) for each in (guest, worker)} == {"revoked"}
