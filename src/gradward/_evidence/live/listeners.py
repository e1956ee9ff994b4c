"""What users give as `on_event`. These only describe, so they can be pickled and sent to a spawned rank."""

import importlib.util
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from gradward._base.errors import ConfigError
from gradward._base.events import Event
from gradward._base.text import matches
from gradward._evidence.live.addresses import is_host, split_syslog, split_webhook

_LONGEST_TIMEOUT = 300
_HEADER_NAME, _HEADER_VALUE = r"[\w!#$%&'*+.^`|~-]+", r"[\t -~]*"
_FRAMING = {"connection", "content-length", "transfer-encoding"}


@dataclass(frozen=True)
class Prometheus:
    """Serves metrics at `http://host:port/metrics`, from the first rank of each machine.

    Whoever reaches the port can read them, so it is on loopback unless `host` says otherwise.
    """

    port: int
    _: KW_ONLY
    host: str = "127.0.0.1"

    def __post_init__(self) -> None:
        if isinstance(self.port, bool) or not isinstance(self.port, int) or not 0 < self.port < 65536:
            raise ConfigError("Prometheus needs a port to serve on, from 1 to 65535, as in Prometheus(9464).")
        if not is_host(self.host):
            raise ConfigError(
                "Prometheus's host is an address of this machine, without a port: '127.0.0.1', or '0.0.0.0' "
                "for every interface."
            )


@dataclass(frozen=True)
class TensorBoard:
    """Writes scalars and the events' texts into a local `folder`, from the first rank."""

    folder: str | os.PathLike[str]

    def __post_init__(self) -> None:
        folder = os.fspath(self.folder) if isinstance(self.folder, os.PathLike) else self.folder
        if not isinstance(folder, str) or not folder or "\0" in folder or "://" in folder:
            raise ConfigError("TensorBoard needs the path of a local folder, as in TensorBoard('tb/guard').")
        object.__setattr__(self, "folder", folder)


@dataclass(frozen=True, init=False, repr=False)
class Webhook:
    """Posts each alert to `url` as JSON. `timeout` is the seconds that the server may stay silent.

    Certificates are verified and redirects are not followed. A pickle of this holds the URL and the headers.
    """

    url: str
    headers: tuple[tuple[str, str], ...]
    timeout: float

    def __init__(self, url: str, *, headers: Mapping[str, str] | None = None, timeout: float = 5.0) -> None:
        split_webhook(url)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float):
            timeout = 0
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise ConfigError(f"A Webhook's timeout is in seconds: over 0, and at most {_LONGEST_TIMEOUT}.")
        object.__setattr__(self, "url", url)
        object.__setattr__(self, "headers", () if headers is None else _checked_headers(headers))
        object.__setattr__(self, "timeout", timeout)

    def __repr__(self) -> str:
        parts = split_webhook(self.url)
        return f"Webhook('{parts.scheme}://{parts.netloc.rpartition('@')[2]}/...')"


@dataclass(frozen=True)
class Syslog:
    """Sends each alert to `host:port` (UDP), `tcp://host:port` or a Unix socket such as `/dev/log`."""

    address: str | os.PathLike[str] = "127.0.0.1:514"

    def __post_init__(self) -> None:
        if isinstance(self.address, os.PathLike):
            object.__setattr__(self, "address", os.path.abspath(self.address))
        split_syslog(self.address)


Listener = Prometheus | TensorBoard | Webhook | Syslog | Callable[[Event], object]
OnEvent = Listener | Sequence[Listener] | None

_KINDS = (Prometheus, TensorBoard, Webhook, Syslog)
_EXTRAS = {Prometheus: ("prometheus_client", "prometheus"), TensorBoard: ("tensorboard", "tensorboard")}


def check_listeners(on_event: OnEvent) -> tuple[Listener, ...]:
    """The same answer on every rank, also on those that would not open a listener. Opens nothing."""
    if on_event is None:
        return ()
    given = on_event if isinstance(on_event, list | tuple) else [on_event]
    return tuple(_checked(listener) for listener in given)


def _checked(listener: object) -> Listener:
    if isinstance(listener, _KINDS):
        _require_extra(listener)
        return listener
    if isinstance(listener, type) and issubclass(listener, _KINDS):
        raise ConfigError(f"on_event was given the class {listener.__name__}. Call it, with its address.")
    if not callable(listener):
        raise ConfigError(
            f"on_event cannot take a value of type {type(listener).__name__}. Give a function of one event, "
            "or Prometheus(port), TensorBoard(folder), Webhook(url) or Syslog(address) from gradward.live, "
            "or a list of those."
        )
    _check_callback(listener)
    return listener


def _require_extra(listener: object) -> None:
    for kind, (module, extra) in _EXTRAS.items():
        if isinstance(listener, kind) and importlib.util.find_spec(module) is None:
            raise ConfigError(f"{kind.__name__} needs an extra: pip install 'gradward[{extra}]'")


def _check_callback(function: Callable[..., object]) -> None:
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(body) for test in lazy for body in (function, type(function).__call__)):
        raise ConfigError(
            "A callback in on_event is async or a generator, so calling it would run nothing. Give a plain "
            "function: it runs on a thread of its own, and may block."
        )
    try:
        inspect.signature(function).bind(None)
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        raise ConfigError(f"A callback in on_event must take one argument, the event: {error}.") from None


def _checked_headers(headers: object) -> tuple[tuple[str, str], ...]:
    if not isinstance(headers, Mapping) or not all(
        matches(_HEADER_NAME, name) and matches(_HEADER_VALUE, value) for name, value in headers.items()
    ):
        raise ConfigError(
            "A Webhook's headers are a dict of ASCII text, as in {'Authorization': 'Bearer ...'}. A token "
            "read from a file may end in a newline: strip it."
        )
    if framing := _FRAMING & {name.lower() for name in headers}:
        raise ConfigError(f"A Webhook sets the header {min(framing)!r} itself. Leave it out.")
    return tuple(headers.items())
