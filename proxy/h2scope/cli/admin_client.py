"""The command line's calls to a running proxy's admin API."""

import http.client
import json
import socket
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from h2scope.config.address import Address, parse_address
from h2scope.config.errors import ConfigError

_TIMEOUT = 10.0
# An endless answer has a heartbeat every 15 s.
_SILENCE = 45.0
_OF_RULES = ("proxy", "faults", "rules")


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("localhost", timeout=timeout)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self._path)


def on_running_proxy(function: Callable[..., None]) -> Callable[..., None]:
    admin = click.option(
        "--admin", envvar="H2SCOPE_ADMIN", default="127.0.0.1:9379", show_default=True, metavar="ADDR",
        help="The proxy's admin address.",
    )  # fmt: skip
    token = click.option("--admin-token", envvar="H2SCOPE_ADMIN_TOKEN", help="Its token; also H2SCOPE_ADMIN_TOKEN.")
    return admin(token(function))


def call_admin(
    admin: str, token: str | None, verb: str, path: str, body: bytes | None = None, has: Collection[str] = _OF_RULES
) -> dict[str, Any]:
    """`has` are the fields by which the answer is known."""
    address = _address(admin)
    with _answer_to(address, token, verb, path, body) as response:
        return _checked(address, response.read(), has) | {"address": str(address)}


def follow_admin(admin: str, token: str | None, path: str) -> Iterator[bytes]:
    """The lines of an endless answer, until the proxy closes the connection."""
    address = _address(admin)
    with _answer_to(address, token, "GET", path, None, _SILENCE) as response:
        if response.getheader("content-type") != "text/event-stream":
            _checked(address, response.read(), None)
        with suppress(http.client.IncompleteRead, ConnectionError):
            yield from response


@contextmanager
def _answer_to(
    address: Address, token: str | None, verb: str, path: str, body: bytes | None, timeout: float = _TIMEOUT
) -> Iterator[http.client.HTTPResponse]:
    connection = (
        _UnixConnection(address.path, timeout)
        if address.path
        else http.client.HTTPConnection(address.host, address.port, timeout)
    )
    headers = {"content-type": "application/json"} if body is not None else {}
    if token:
        headers["authorization"] = f"Bearer {token.strip()}"
    try:
        connection.request(verb, path, body, headers)
        yield connection.getresponse()
    except OSError as error:
        raise ConfigError(f"cannot reach a proxy at {address}: {error.strerror or error}; name its --admin") from None
    except (ValueError, http.client.HTTPException):
        raise _stranger(address) from None
    finally:
        connection.close()


def _checked(address: Address, body: bytes, has: Collection[str] | None) -> dict[str, Any]:
    answer = json.loads(body)
    if isinstance(answer, dict) and "error" in answer:
        raise ConfigError(f"the proxy at {address} refused: {answer['error']}")
    if not (isinstance(answer, dict) and has is not None and answer.keys() >= {*has}):
        raise _stranger(address)
    return answer


def _stranger(address: Address) -> ConfigError:
    return ConfigError(f"{address} does not answer as h2scope's admin port does")


def _address(admin: str) -> Address:
    try:
        address = parse_address(admin)
    except ValueError as error:
        raise ConfigError(f"--admin: {error}") from None
    # A proxy's own H2SCOPE_ADMIN, as seen from inside its container.
    return Address("127.0.0.1", address.port) if address.host in ("0.0.0.0", "::") else address
