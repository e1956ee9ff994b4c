import contextlib
import socket
import threading
from dataclasses import replace

import pytest

from gradward._server.identity.authority import Authority
from gradward._server.identity.diagnosis import diagnose
from tests.server.identity.parts import calling, days, serving


def test_each_refusal_by_grpc_gets_its_own_reason_and_fix(authority, server, worker, tmp_path):
    def made(name, role, offset=0, by=authority):
        return replace(by.issue(name, role, tmp_path / name, now=days(offset)), ca_pem=authority.ca_pem)

    other, found = Authority.init(tmp_path / "other"), []
    for reason, fix, theirs, ours, name in (
        ("wrong_host", "hub.example, localhost.*--host far.example", server, worker, "far.example"),
        ("wrong_host", "--host 10.1.2.3", server, worker, "10.1.2.3"),
        ("server_expired", "expired at.*ca renew", made("a", "server", -9), worker, None),
        ("server_not_yet_valid", "not valid until.*clock", made("b", "server", 2), worker, None),
        ("server_unknown_ca", "another CA", made("c", "server", by=other), worker, None),
        ("not_a_server", "--role server", made("localhost", "worker"), worker, "localhost"),
        ("expired", "ca renew d", server, made("d", "worker", -9), None),
        ("not_yet_valid", "clocks", server, made("e", "worker", 2), None),
        ("unknown_ca", "does not trust its CA", server, made("f", "worker", by=other), None),
        ("not_a_client", "--role worker", server, server, None),
    ):
        with serving(theirs) as port, calling(port, ours, name or "127.0.0.1") as call:
            assert call() is None, reason
            error = diagnose("127.0.0.1", port, ours, server_name=name, timeout=30)
        with pytest.raises(type(error), match=fix):
            raise error
        assert error.reason == reason
        found.append(str(error))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1", "::1", "hub.example"])
def test_a_handshake_that_works_needs_no_explanation(server, worker, name):
    with serving(server) as port, calling(port, worker, f"[{name}]" if ":" in name else name) as call:
        assert call() == "in"
        assert diagnose("127.0.0.1", port, worker, server_name=name, timeout=30) is None


def test_nobody_listening_or_answering_is_no_refusal(worker):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        assert diagnose(*held.getsockname(), worker) is None
        held.listen()
        assert diagnose(*held.getsockname(), worker, timeout=0.05) is None


@pytest.mark.parametrize(("reply", "reason"), [(b"HTTP/1.1 400 Bad Request\r\n\r\n", "not_tls"), (b"", None)])
def test_something_else_on_the_port(worker, reply, reason):
    def answer():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(30)
            connection.recv(65536)
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        (thread := threading.Thread(target=answer)).start()
        error = diagnose(*listener.getsockname(), worker, timeout=30)
        thread.join(30)
    assert (error and error.reason) == reason
