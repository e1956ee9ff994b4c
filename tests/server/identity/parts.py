"""Other people's CAs, made with the openssl command, and real gRPC at both ends."""

import contextlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from gradward._base.errors import RefusedError
from gradward._server.identity.keys import key_pem
from tests.tools import need

EC, RSA = "ec", "rsa"
INTERMEDIATE = ("basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign,cRLSign")
SERVER = ("subjectAltName=DNS:localhost,IP:127.0.0.1",)
DAY = timedelta(days=1)


def days(count):
    return datetime.now(UTC) + count * DAY


def reason(call, *arguments, **keywords):
    with pytest.raises(RefusedError) as caught:
        call(*arguments, **keywords)
    return caught.value.reason


def openssl(*arguments, cwd=None, check=True):
    need("openssl")
    command = ["openssl", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=60, check=False)
    assert not (check and done.returncode), done.stderr
    return done.stdout + done.stderr


def new_key(kind, file):
    """The options that give `openssl req` a key in `file`. It takes up to a second to make an RSA key."""
    if kind == EC:
        return "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", file
    file.write_bytes(key_pem(rsa.generate_private_key(65537, 2048)))
    return "-new", "-key", file


class Foreign:
    """A root, or with `above` an intermediate."""

    def __init__(self, folder, kind=EC, above=None):
        self.folder, self.key, self.certificate = folder, folder / "key.pem", folder / "cert.pem"
        if above:
            above.issue(folder, f"/CN={folder.name}", *INTERMEDIATE, kind=kind)
        else:
            folder.mkdir()
            subject = ("-subj", f"/O=Elsewhere/CN={folder.name}")
            openssl("req", "-x509", *new_key(kind, self.key), *subject, "-out", self.certificate)
        self.root = above.root if above else self.certificate
        self.intermediates = self.certificate.read_bytes() if above else b""
        (folder / "index").touch()

    def issue(self, out, subject, *extensions, kind=EC):
        out.mkdir()
        openssl("req", *new_key(kind, out / "key.pem"), "-subj", subject, "-out", "csr", cwd=out)
        (out / "extensions").write_text("\n".join(extensions))
        signer = ("-CA", self.certificate, "-CAkey", self.key, "-CAcreateserial")
        more = ("-extfile", "extensions") if extensions else ()
        openssl("x509", "-req", "-in", "csr", *signer, *more, "-days", 20, "-out", "cert.pem", cwd=out)
        with (out / "cert.pem").open("ab") as file:
            file.write(self.intermediates)
        shutil.copy(self.root, out / "ca.pem")
        return out

    def crl(self, *revoked, number=None, options=(), extensions=""):
        settings = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=2\n"
        if number is not None:
            (self.folder / "number").write_text(f"{number:02x}\n")
            settings += "crlnumber=number\n"
        (self.folder / "settings").write_text(settings + f"crl_extensions=more\n[more]\n{extensions}\n")
        command = ("ca", "-config", "settings", "-cert", self.certificate, "-keyfile", self.key)
        for folder in revoked:
            openssl(*command, "-revoke", folder / "cert.pem", cwd=self.folder)
        openssl(*command, "-gencrl", *options, "-out", "list", cwd=self.folder)
        return (self.folder / "list").read_bytes()


@contextlib.contextmanager
def serving(credentials, trust=None, ca_pem=None):
    """Yields the port of a server that answers with the caller's name, or why `trust` refuses it."""

    def who(_, context):
        try:
            return trust.check(context.auth_context()["x509_pem_cert"][0]).name.encode() if trust else b"in"
        except RefusedError as error:
            return error.reason.encode()

    handler = grpc.method_handlers_generic_handler("test", {"Who": grpc.unary_unary_rpc_method_handler(who)})
    pair = [(credentials.key_pem, credentials.chain_pem)]
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [handler])
        secured = grpc.ssl_server_credentials(pair, ca_pem or credentials.ca_pem, require_client_auth=True)
        port = server.add_secure_port("127.0.0.1:0", secured)
        server.start()
        try:
            yield port
        finally:
            server.stop(0).wait(30)


@contextlib.contextmanager
def calling(port, credentials, name="127.0.0.1"):
    """Yields a function that calls over one channel. It gives None when gRPC cannot connect."""
    secured = grpc.ssl_channel_credentials(credentials.ca_pem, credentials.key_pem, credentials.chain_pem)
    options = [("grpc.ssl_target_name_override", name), ("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"127.0.0.1:{port}", secured, options) as channel:

        def call():
            try:
                return channel.unary_unary("/test/Who")(b"", timeout=30).decode()
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    raise
                return None

        yield call


def answer(server, client, trust=None):
    with serving(server, trust) as port, calling(port, client) as call:
        return call()
