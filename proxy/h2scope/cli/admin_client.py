"""The command line's calls to a running proxy's admin API."""

import http.client
import json
import socket
from typing import Any

from h2scope.config.address import Address, parse_address
from h2scope.config.errors import ConfigError

_TIMEOUT = 10.0


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", timeout=_TIMEOUT)
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(_TIMEOUT)
        self.sock.connect(self._path)


def call_admin(admin: str, token: str | None, verb: str, path: str, body: bytes | None = None) -> dict[str, Any]:
    address = _address(admin)
    connection = (
        _UnixConnection(address.path)
        if address.path
        else http.client.HTTPConnection(address.host, address.port, _TIMEOUT)
    )
    headers = {"content-type": "application/json"} if body is not None else {}
    if token:
        headers["authorization"] = f"Bearer {token.strip()}"
    try:
        connection.request(verb, path, body, headers)
        response = connection.getresponse()
        answer = json.loads(response.read())
    except OSError as error:
        raise ConfigError(f"cannot reach a proxy at {address}: {error.strerror or error}; name its --admin") from None
    except (ValueError, http.client.HTTPException):
        answer = None
    finally:
        connection.close()
    if isinstance(answer, dict) and "error" in answer:
        raise ConfigError(f"the proxy at {address} refused: {answer['error']}")
    if not (isinstance(answer, dict) and {"proxy", "faults", "rules"} <= answer.keys()):
        raise ConfigError(f"{address} does not answer as h2scope's admin port does")
    return answer | {"address": str(address)}


def _address(admin: str) -> Address:
    try:
        address = parse_address(admin)
    except ValueError as error:
        raise ConfigError(f"--admin: {error}") from None
    # A proxy's own H2SCOPE_ADMIN, as seen from inside its container.
    return Address("127.0.0.1", address.port) if address.host in ("0.0.0.0", "::") else address
