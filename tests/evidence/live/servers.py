"""Real receivers on loopback."""

import contextlib
import datetime
import ipaddress
import json
import re
import socket
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.evidence.live.samples import DEADLINE


class Server(socketserver.ThreadingTCPServer):
    """Holds its port from the start, but refuses connections until `listen`."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, handler, address=("127.0.0.1", 0), kind=socket.SOCK_STREAM):
        self.address_family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        self.socket_type = kind
        super().__init__(address, handler, bind_and_activate=False)
        self.server_bind()
        self.port = self.server_address[1]
        self.received, self.clients, self._thread = [], [], None

    def listen(self):
        self.server_activate()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        self._thread.start()
        return self

    def hang_up(self):
        for client in self.clients:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def close(self):
        if self._thread:
            self.shutdown()
        self.hang_up()
        self.server_close()


class Hook(Server):
    """Answers with each of `answers` in turn, and then 200. None hangs, and bytes are sent as they are."""

    def __init__(self, *answers, certificate=None):
        super().__init__(_HookHandler)
        self.answers, self.requests, self.elsewhere = list(answers), [], ""
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)


class _HookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.clients.append(self.connection)
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers))
        answer = self.server.answers.pop(0) if self.server.answers else 200
        if answer is None:
            self.rfile.read(1)
        elif isinstance(answer, bytes):
            self.wfile.write(answer)
        else:
            if answer == 200:
                self.server.received.append(json.loads(body, parse_constant=lambda name: 1 / 0))
            self.send_response(answer, self.path)
            self.send_header("Location", self.server.elsewhere)
            self.end_headers()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))

    def log_message(self, *_):
        pass


class CountedOctets(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.clients.append(self.connection)
        while size := b"".join(iter(lambda: self.rfile.read(1).strip(), b"")):
            self.server.received.append(self.rfile.read(int(size)))


class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.clients.append(self.connection)
        for line in self.rfile:
            self.server.received.append(line.removesuffix(b"\n"))


def datagrams(address=("127.0.0.1", 0)):
    link = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET, socket.SOCK_DGRAM)
    link.bind(address)
    link.settimeout(DEADLINE)
    return link


# The grammar of RFC 5424, section 6, for one element of structured data.
_PARAMETER = r' ([!#-<>-\\^-~]{1,32})="((?:[^"\\\]]|\\["\\\]])*)"'
_RECORD = (
    r"<(?P<priority>\d{1,3})>1 \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{1,6}Z (?P<host>[!-~]{1,255}) gradward \d+ "
    rf"(?P<kind>[!-~]{{1,32}}) \[gradward@32473(?P<data>(?:{_PARAMETER})*)\] (?P<message>.*)"
)
_LOCAL_RECORD = (
    r"<(?P<priority>\d{1,3})>[A-Z][a-z]{2} [ \d]\d \d\d:\d\d:\d\d gradward\[\d+\]: (?P<kind>[!-~]{1,32}) "
    rf"\[(?P<data>{_PARAMETER[1:]}(?:{_PARAMETER})*)\] (?P<message>.*)"
)


def parsed(record, local=False):
    fields = re.fullmatch(_LOCAL_RECORD if local else _RECORD, record.decode()).groupdict()
    pairs = re.findall(_PARAMETER, " " + fields.pop("data"))
    return fields | {name: re.sub(r"\\(.)", r"\1", value) for name, value in pairs}


def make_certificate(path, address):
    """A certificate for `address` that is its own authority, in one file with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = key.private_bytes(pem, pkcs8, serialization.NoEncryption())
    path.write_bytes(certificate.public_bytes(pem) + secret)
    return path
