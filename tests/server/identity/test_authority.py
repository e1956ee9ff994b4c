import json
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from gradward import ArtefactError, ConfigError
from gradward._base.errors import RefusedError
from gradward._server.identity import storage
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials
from gradward._server.identity.enrollment import make_request
from gradward._server.identity.identity import Identity
from gradward._server.identity.ledger import RECENT
from gradward._server.identity.trust import Trust
from tests.server.identity.parts import DAY, days, openssl, reason

GOLDEN = Path(__file__).parent / "golden"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_init_twice_keeps_everything(authority, worker):
    authority.revoke("w1")
    before = contents(authority.folder)
    assert authority.created
    assert not Authority.init(authority.folder).created
    assert contents(authority.folder) == before


def test_inits_at_once_make_one_ca(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(Authority.init, [tmp_path / "ca"] * 4))
    assert sum(each.created for each in made) == len({each.ca_pem for each in made}) == 1


def test_init_overwrites_nothing_in_a_folder_that_is_not_a_ca(worker):
    before = contents(worker.folder)
    with pytest.raises(ConfigError, match="not a gradward CA"):
        Authority.init(worker.folder)
    assert before.items() <= contents(worker.folder).items()


def test_only_the_owner_can_read_keys(authority, worker, tmp_path):
    make_request(tmp_path / "own")
    for key in (authority.folder / "ca-key.pem", worker.folder / "key.pem", tmp_path / "own/key.pem"):
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert "PRIVATE" not in repr(worker)


def test_certificates_pass_strict_verification_for_their_role_alone(authority, server, worker):
    def verdict(who, *options):
        files = ("-CAfile", who.folder / "ca.pem", "-crl_check", "-CRLfile", who.folder / "crl.pem")
        return openssl("verify", "-x509_strict", *files, *options, who.folder / "cert.pem", check=False)

    for host in (("-verify_hostname", "localhost"), ("-verify_ip", "127.0.0.1"), ("-verify_ip", "::1")):
        assert verdict(server, "-purpose", "sslserver", *host).endswith(": OK\n")
    assert verdict(worker, "-purpose", "sslclient").endswith(": OK\n")
    assert "purpose" in verdict(worker, "-purpose", "sslserver")
    assert "purpose" in verdict(server, "-purpose", "sslclient")
    policy = PolicyBuilder().store(Store(x509.load_pem_x509_certificates(authority.ca_pem)))
    leaf = x509.load_der_x509_certificate(server.identity.der)
    assert policy.build_server_verifier(x509.DNSName("hub.example")).verify(leaf, [])[0] == leaf


@pytest.mark.parametrize("seconds", [1, 2, 3, 10, 3600, 7 * 86400])
@pytest.mark.parametrize("microsecond", [0, 999_999])
def test_any_lifetime_is_valid_at_once_and_due_before_it_ends(authority, tmp_path, seconds, microsecond):
    now, life = datetime.now(UTC).replace(microsecond=microsecond), timedelta(seconds=seconds)
    made = authority.issue("w", "worker", tmp_path / "w", lifetime=life, now=now)
    made.check(now)
    made.check(now + life * 0.99)
    assert not made.due(now + life * 0.3)
    assert made.due(made.identity.not_after - life * 0.3)
    assert reason(made.check, now + life + timedelta(seconds=1)) == "expired"


def test_a_clock_that_is_a_little_behind_is_allowed_for(worker):
    worker.check(datetime.now(UTC) - timedelta(minutes=4))
    assert reason(worker.check, datetime.now(UTC) - timedelta(hours=1)) == "not_yet_valid"


def test_nothing_outlives_the_ca(authority, tmp_path):
    late = authority.issue("w", "worker", tmp_path / "w", now=days(3648))
    assert late.identity.not_after == authority.issuer.certificate.not_valid_after_utc
    with pytest.raises(ConfigError, match="CA's own certificate expired"):
        authority.issue("x", "worker", tmp_path / "x", now=days(3651))
    assert not (tmp_path / "x/key.pem").exists()


def test_bad_terms_are_refused_and_leave_nothing(authority, tmp_path):
    cases = [({"name": n}, "cannot be a name") for n in ("", "../x", "a b", "w\n", "-w", "wörker", "w" * 65)]
    hosts = ("", "0.0.0.0", "::", "hub:50051", "https://hub", "a..b", "10.0.0.256", "*", "*.org", "a,b")
    cases += [({"role": "server", "hosts": [host]}, "not a host") for host in hosts]
    cases += [({"lifetime": life}, "between 1 second") for life in (0 * DAY, -DAY, 4000 * DAY)]
    cases += [({"role": "wroker"}, "Did you mean 'worker'"), ({"hosts": ["a"]}, "Only a server")]
    for terms, message in cases:
        with pytest.raises(ConfigError, match=message):
            authority.issue(**{"name": "w", "role": "worker", "out": tmp_path / "w"} | terms)
    assert not (tmp_path / "w").exists()
    assert authority.list() == []


def test_hosts_are_taken_as_people_type_them(authority, tmp_path):
    hosts = ["Hub.Example.", " 10.0.0.1", "[FD00:0::1]", "bücher.example", "*.pods.local", "localhost"]
    made = authority.issue("s", "server", tmp_path / "s", hosts=hosts)
    expected = "hub.example 10.0.0.1 fd00::1 xn--bcher-kva.example *.pods.local localhost 127.0.0.1 ::1"
    assert made.identity.hosts == tuple(expected.split())


def test_issue_overwrites_no_key_and_no_ca(authority, worker, tmp_path):
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/tls.key").write_text("mine")
    before = contents(tmp_path)
    for out, message in (("w1", "never overwritten"), ("pod", "never overwritten"), ("ca", "CA's own")):
        with pytest.raises(ConfigError, match=message):
            authority.issue("w2", "worker", tmp_path / out)
    assert contents(tmp_path) == before


def test_a_name_is_one_holder_with_one_role(authority, worker, tmp_path):
    with pytest.raises(ConfigError, match="has the role worker"):
        authority.issue("w1", "operator", tmp_path / "a")
    with pytest.raises(ConfigError, match="only in case"):
        authority.issue("W1", "worker", tmp_path / "a")


def test_the_operator_decides_whatever_a_request_asks_for(authority, tmp_path):
    asks = ("-subj", "/OU=gradward:operator/CN=boss", "-addext", "basicConstraints=CA:TRUE")
    asks += ("-addext", "subjectAltName=DNS:hub.example", "-addext", "extendedKeyUsage=serverAuth")
    key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-384", "-nodes", "-keyout", "key.pem")
    openssl("req", *key, *asks, "-outform", "DER", "-out", "csr", cwd=tmp_path)
    authority.deliver(authority.sign((tmp_path / "csr").read_bytes(), "w9", "worker"), tmp_path)
    who = Credentials.load(tmp_path).identity
    assert (who.name, who.role, who.hosts) == ("w9", "worker", ())
    extensions = x509.load_der_x509_certificate(who.der).extensions
    assert not extensions.get_extension_for_class(x509.BasicConstraints).value.ca

    damaged = bytearray((tmp_path / "csr").read_bytes())
    damaged[-1] ^= 1
    with pytest.raises(ConfigError, match="not signed by its own key"):
        authority.sign(bytes(damaged), "w10", "worker")


def test_one_key_cannot_have_two_names_or_come_back_after_revocation(authority, tmp_path):
    make_request(tmp_path / "w")
    request = (tmp_path / "w/request.pem").read_bytes()
    authority.sign(request, "w", "worker")
    with pytest.raises(ConfigError, match="already belongs to w"):
        authority.sign(request, "other", "worker")
    authority.revoke("w")
    for name in ("w", "other"):
        with pytest.raises(ConfigError, match="was revoked for w"):
            authority.sign(request, name, "worker")


def test_renewal_keeps_the_terms_even_after_expiry(authority, tmp_path):
    old = authority.issue("s", "server", tmp_path / "s", hosts=["a.example"], lifetime=DAY, now=days(-9))
    now = days(0).replace(microsecond=0)
    new, was = Identity.of(authority.renew(old.chain_pem, now=now)), old.identity
    assert (new.name, new.role, new.hosts, new.key_id) == (was.name, was.role, was.hosts, was.key_id)
    assert new.serial != was.serial
    assert new.not_after == now + DAY


def test_another_cas_certificate_is_not_renewed(authority, worker, tmp_path):
    other = Authority.init(tmp_path / "other").issue("w1", "worker", tmp_path / "twin")
    assert reason(authority.renew, other.chain_pem) == "not_ours"
    altered = worker.identity.der.replace(b"\x0c\x02w1", b"\x0c\x02W1")
    assert reason(authority.renew, altered) == "not_ours"


def test_the_ledger_stays_small_and_revoking_covers_every_renewal(authority, worker):
    chains, sizes = [worker.chain_pem], []
    for _ in range(2 * RECENT):
        chains.append(authority.renew(chains[-1]))
        sizes.append(sum(map(len, contents(authority.folder).values())))
    assert max(sizes[RECENT:]) - min(sizes[RECENT:]) < 20  # Signatures vary in length.
    authority.revoke("w1")
    trust = Trust(authority.ca_pem, authority.crl_path)
    assert {reason(call, chain) for chain in chains for call in (trust.check, authority.renew)} == {"revoked"}
    worker.renewed(chains[-1])
    files = ("-CAfile", worker.folder / "ca.pem", "-CRLfile", authority.crl_path, worker.folder / "cert.pem")
    assert "certificate revoked" in openssl("verify", "-crl_check", *files, check=False)


def test_a_revocation_by_another_process_covers_renewals_that_race_with_it(authority, worker):
    code = """
import sys
from gradward._server.identity.authority import Authority
print(flush=True)
input()
Authority.open(sys.argv[1]).revoke("w1")
assert not {"torch", "grpc"} & set(sys.modules)
"""
    command, chains = [sys.executable, "-c", code, authority.folder], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as other:

        def renew(_):
            try:
                chains.append(authority.renew(worker.chain_pem))
            except RefusedError:
                return

        other.stdout.readline()
        renew(None)
        other.stdin.write(b"\n")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(renew, range(60)))
        assert other.wait(60) == 0
    (entry,) = authority.list()
    assert (entry.status(), entry.renewals) == ("revoked", len(chains))
    trust = Trust(authority.ca_pem, authority.crl_path)
    assert {reason(trust.check, chain) for chain in chains} == {"revoked"}


def test_a_lock_that_is_never_released_ends_in_an_error(authority, worker, monkeypatch):
    monkeypatch.setattr(storage, "_LOCK_TIMEOUT", 0.01)
    with storage.locked(authority.folder), pytest.raises(ConfigError, match="Another process has held"):
        authority.renew(worker.chain_pem)


def test_one_key_can_be_retired_and_a_revoked_name_can_get_a_new_one(authority, worker, tmp_path):
    second, trust = (
        authority.issue("w1", "worker", tmp_path / "2"),
        Trust(authority.ca_pem, authority.crl_path),
    )
    authority.revoke("w1", serial=Identity.of(authority.renew(worker.chain_pem)).serial)
    assert reason(trust.check, worker.chain_pem) == "revoked"
    assert trust.check(second.chain_pem) == second.identity
    authority.revoke("w1")
    third = authority.issue("w1", "worker", tmp_path / "3")
    assert reason(trust.check, second.chain_pem) == "revoked"
    assert trust.check(third.chain_pem) == third.identity


@pytest.mark.parametrize("fault", ["lost", "damaged", "old"])
def test_init_rebuilds_the_list_from_the_ledger(authority, worker, fault):
    empty = authority.crl_path.read_bytes()
    authority.revoke("w1")
    authority.crl_path.unlink()
    if fault != "lost":
        authority.crl_path.write_bytes(empty if fault == "old" else b"?")
    Authority.init(authority.folder)
    assert reason(Trust(authority.ca_pem, authority.crl_path).check, worker.chain_pem) == "revoked"


def test_an_old_ledger_takes_nothing_off_the_list(authority, worker, server):
    record = authority.folder / "issued/w1.json"
    old = record.read_bytes()
    authority.revoke("w1")
    record.write_bytes(old)
    authority.revoke("hub")
    assert reason(Trust(authority.ca_pem, authority.crl_path).check, worker.chain_pem) == "revoked"


@pytest.mark.parametrize("file", ["ca.json", "issued/w1.json"])
def test_damage_is_named(authority, worker, file):
    for text in ("", "{}", "[]", "[1]", '[{"certificate": "x"}]', "null", "[" * 100_000):
        (authority.folder / file).write_text(text)
        with pytest.raises(ArtefactError, match=f"{file} is damaged"):
            Authority.open(authority.folder).list()


def test_a_later_version_is_refused(authority):
    (authority.folder / "ca.json").write_text(json.dumps({"format": "gradward-ca", "version": 2}))
    with pytest.raises(ArtefactError, match="Upgrade gradward"):
        Authority.open(authority.folder)


def test_the_folder_of_version_1_still_works(tmp_path):
    authority = Authority.open(shutil.copytree(GOLDEN / "ca-v1", tmp_path / "ca"))
    now = datetime(2026, 1, 3, tzinfo=UTC)
    found = [(e.identity.name, e.identity.role, e.renewals, e.status(now)) for e in authority.list()]
    assert found == [
        ("gone", "worker", 20, "revoked"),
        ("hub", "server", 0, "valid"),
        ("w1", "worker", 1, "valid"),
    ]
    trust = Trust(authority.ca_pem, authority.crl_path)
    # An early renewal, which the list does not name.
    assert reason(trust.check, (GOLDEN / "revoked-v1.pem").read_bytes(), now) == "revoked"
    renewed = authority.renew(authority.list("hub")[0].certificate, now=now)
    assert trust.check(renewed, now).not_after == now + 7 * DAY
    authority.revoke("hub", now=now)
    assert reason(trust.check, renewed, now) == "revoked"
