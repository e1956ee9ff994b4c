"""The descriptions: checked when made, picklable, and discreet."""

import dataclasses
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from gradward import ConfigError, live
from gradward._evidence import check_listeners
from gradward._evidence.live.addresses import split_syslog
from tests.evidence.live.samples import DEADLINE

URL = "https://me:SECRET@hooks.invalid:8443/SECRET?token=SECRET#SECRET"
ALL = [
    live.Prometheus(9464),
    live.TensorBoard(Path("tb")),
    live.Webhook(URL, headers={"X-SECRET": "SECRET"}),
    live.Syslog(),
]


def test_the_public_module_has_the_four_and_loads_nothing_heavy():
    code = "import sys; from gradward import live; print([n for n in dir(live) if n[0] != '_'], *sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=DEADLINE)
    assert said.startswith("['Prometheus', 'Syslog', 'TensorBoard', 'Webhook']")
    assert not {"torch", "numpy", "tensorboard", "prometheus_client", "ssl"} & set(said.split())


@pytest.mark.parametrize("listener", ALL, ids=lambda listener: type(listener).__name__)
def test_a_listener_is_a_frozen_value(listener):
    assert {pickle.loads(pickle.dumps(listener))} == {listener}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(listener, dataclasses.fields(listener)[0].name, None)


def test_a_repr_holds_no_secret():
    assert repr(ALL[2]) == str(ALL[2]) == "Webhook('https://hooks.invalid:8443/...')"


def test_one_or_many_are_taken_and_nothing_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check_listeners(None) == check_listeners([]) == ()
    assert check_listeners(print) == (print,)
    assert check_listeners([*ALL, [].append])[:4] == tuple(ALL)
    assert not list(tmp_path.iterdir())


async def awaited(event):
    pass


REFUSED = [
    *((live.Prometheus, port, {}, "from 1 to 65535") for port in (0, 65536, "9464", True, 9464.0)),
    *((live.Prometheus, 1, {"host": host}, "without a port") for host in ("", None, "a:1", "a..b")),
    *((live.TensorBoard, folder, {}, "local folder") for folder in ("", None, b"tb", "a\0", "s3://SECRET")),
    *(
        (live.Webhook, url, {}, "http or https")
        for url in (
            *(None, "", "a/SECRET", "file:///SECRET", "ftp://a/SECRET", "https:///SECRET", "https://a:0/"),
            *("https://a/SECRET\n", "https://a/SECRET é", "https://me:SECRET/x@a", "https://[SECRET/"),
            "https://a/" + "SECRET" * 2000,
        )
    ),
    *((live.Webhook, URL, {"timeout": t}, "in seconds") for t in (0, -1, None, "5", float("nan"), 1e9, True)),
    *(
        (live.Webhook, URL, {"headers": headers}, "ASCII text")
        for headers in ("SECRET", {"A": "SECRET\n"}, {"A: SECRET": ""}, {"A": 1}, {"A": "SECRET\r\nB: 1"})
    ),
    (live.Webhook, URL, {"headers": {"Content-Length": "1"}}, "Leave it out"),
    *(
        (live.Syslog, address, {}, "such as 'host:514'")
        for address in (
            "",
            514,
            "514",
            "::1",
            "a:b",
            "a:70000",
            "tls://a",
            "me:SECRET@a",
            "dev/log",
            "/a" * 99,
        )
    ),
    (check_listeners, URL, {}, "type str"),
    (check_listeners, [print, None], {}, "type NoneType"),
    (check_listeners, [[print]], {}, "type list"),
    (check_listeners, live.Syslog, {}, "Call it"),
    (check_listeners, awaited, {}, "async"),
    (check_listeners, lambda event: (yield), {}, "generator"),
    (check_listeners, lambda: None, {}, "one argument"),
    (check_listeners, lambda a, b: None, {}, "one argument"),
]


@pytest.mark.parametrize(("make", "value", "keywords", "fix"), REFUSED, ids=range(len(REFUSED)))
def test_a_mistake_is_refused_with_its_fix_and_without_the_secret(make, value, keywords, fix):
    with pytest.raises(ConfigError, match=fix) as caught:
        make(value, **keywords)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("listener", "module", "extra"),
    [(ALL[0], "prometheus_client", "prometheus"), (ALL[1], "tensorboard", "tensorboard")],
)
def test_a_missing_extra_is_named(listener, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"pip install 'gradward\[{extra}\]'"):
        check_listeners(listener)


@pytest.mark.parametrize(
    ("listener", "meaning"),
    [
        (live.Syslog(), ("udp", "127.0.0.1", 514)),
        (live.Syslog("siem"), ("udp", "siem", 514)),
        (live.Syslog("[::1]:5514"), ("udp", "::1", 5514)),
        (live.Syslog("tcp://siem:601"), ("tcp", "siem", 601)),
        (live.Syslog("unix:///a/log"), ("unix", "/a/log", 0)),
        (live.Syslog(Path("/a/log")), ("unix", "/a/log", 0)),
    ],
)
def test_the_forms_of_a_syslog_address(listener, meaning):
    assert split_syslog(listener.address) == meaning
