"""Finding, checking and downloading, on small IDX files and a server on loopback."""

import contextlib
import gzip
import hashlib
import os
import struct
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError

import numpy as np
import pytest

from gradward import ArtefactError, ConfigError
from gradward._sim.datasets import IdxFile, Source, read_fashion_mnist

ARRAYS = {"images": np.arange(24, dtype=np.uint8).reshape(2, 3, 4), "labels": np.array([7, 1], np.uint8)}
FILES = {
    name: struct.pack(f">3xB{array.ndim}I", array.ndim, *array.shape) + array.tobytes()
    for name, array in ARRAYS.items()
}
PARTS = tuple(
    IdxFile(name, ARRAYS[name].shape, hashlib.sha256(data).hexdigest()) for name, data in FILES.items()
)
GOOD = FILES["images"]
DAMAGE = {
    "empty": (b"", "shorter"),
    "cut short": (GOOD[:-1], "shorter"),
    "padded": (GOOD + b"\0", "longer"),
    "one byte changed": (GOOD[:-1] + b"\xff", "SHA-256"),
    "gzip cut short": (gzip.compress(GOOD)[:-12], "compression is damaged"),
    "gzip garbled": (gzip.compress(GOOD)[:10] + b"\xff" * 40, "compression is damaged"),
    "gzip bomb": (gzip.compress(bytes(10_000_000)), "longer"),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        with contextlib.suppress(ConnectionError):
            self.server.answer(self)

    def send(self, body=b""):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.closing = [], threading.Event()
        server.answer = lambda request: request.send(gzip.compress(FILES[request.path[1:-3]]))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gradward" / "fashion-mnist"


@pytest.fixture
def source(tmp_path, server, cache):
    return Source(tmp_path / "system", f"http://127.0.0.1:{server.server_port}", 30.0, PARTS)


def fill(folder, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in FILES.items():
        (folder / f"{name}{suffix}").write_bytes(gzip.compress(data, 1) if suffix else data)


def assert_right(arrays):
    assert [array.tolist() for array in arrays] == [array.tolist() for array in ARRAYS.values()]


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("layout", [".", "raw", "FashionMNIST/raw"])
def test_every_layout_is_read(layout, suffix, source, tmp_path):
    fill(tmp_path / "given" / layout, suffix)
    assert_right(read_fashion_mnist(tmp_path / "given", source))


def test_an_incomplete_folder_is_refused_and_nothing_else_is_tried(source, server, tmp_path):
    fill(source.system)
    (tmp_path / "images").write_bytes(GOOD)
    os.mkfifo(tmp_path / "labels")  # opening it would hang
    with pytest.raises(ConfigError, match=r"it lacks labels \(plain"):
        read_fashion_mnist(tmp_path, source)
    assert server.requests == []


@pytest.mark.parametrize(("data", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_named_with_the_fix(data, cause, source, tmp_path):
    fill(tmp_path)
    (tmp_path / "images").write_bytes(data)
    with pytest.raises(ArtefactError, match=f"images cannot be used.*{cause}.*Replace it"):
        read_fashion_mnist(tmp_path, source)


def test_the_system_copy_saves_a_download(source, server):
    fill(source.system, ".gz")
    assert_right(read_fashion_mnist(None, source))
    assert server.requests == []


def test_each_file_is_downloaded_once(source, server, cache):
    assert_right(read_fashion_mnist(None, source))
    (cache / "labels.gz").unlink()
    assert_right(read_fashion_mnist(None, source))
    assert server.requests == ["/images.gz", "/labels.gz", "/labels.gz"]
    assert sorted(os.listdir(cache)) == ["images.gz", "labels.gz"]


def endless(request):
    request.send()
    while not request.server.closing.is_set():
        request.wfile.write(bytes(4096))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda request: request.send(gzip.compress(GOOD[:-1] + b"\xff")), "SHA-256"),
        (lambda request: request.send(gzip.compress(GOOD)[:-12]), "compression is damaged"),
        (lambda request: request.send_error(404), "404"),
        (lambda request: request.wfile.write(b"not HTTP\r\n"), "answer was broken"),
        (endless, "sent more than"),
    ],
)
def test_a_bad_download_leaves_nothing(answer, cause, source, server, cache):
    server.answer = answer
    with pytest.raises(ArtefactError, match=f"{cause}.*--data-dir") as raised:
        read_fashion_mnist(None, source)
    if isinstance(refusal := raised.value.__cause__, HTTPError):
        refusal.close()  # It is also the response, and holds its socket.
    assert os.listdir(cache) == []


def test_a_trickle_of_headers_meets_the_deadline(source, server):
    def trickle(request):
        request.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
        while not server.closing.wait(0.02):
            request.wfile.write(b"z")

    server.answer = trickle
    with pytest.raises(ArtefactError, match="timed out"):
        read_fashion_mnist(None, replace(source, seconds=0.3))


def test_a_write_that_fails_leaves_nothing(source, cache, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ArtefactError, match="No space left"):
        read_fashion_mnist(None, source)
    assert os.listdir(cache) == []
