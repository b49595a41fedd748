"""The settings of `h2scope run`. Each field is a flag, an H2SCOPE_* variable and a key of the config file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field

from h2scope.config.address import Address, parse_address
from h2scope.config.errors import ConfigError
from h2scope.state.limits import MIB, Limits
from h2scope.state.units import Duration, Size, written_as

DEFAULT_ADMIN = "127.0.0.1:9379"


def _checked_address(text: str) -> str:
    parse_address(text)
    return text


def _checked_admin(text: str) -> str:
    return "off" if text.lower() in ("off", "false") else _checked_address(text)


AddressText = Annotated[str, written_as(_checked_address, {"type": ["string", "integer"]})]
AdminText = Annotated[str, written_as(_checked_admin, {"type": ["string", "integer", "boolean"]})]
# In a config file, a relative path counts from that file's folder.
File = Annotated[str, Meta(extra={"path": True})]


def doc(text: str) -> Meta:
    return Meta(description=text)


class ListenerOptions(msgspec.Struct, kw_only=True):
    """What can differ between listeners. At the top of a config file these are the defaults of all of them."""

    listen: Annotated[AddressText | None, doc("host:port, [v6]:port or unix:PATH. A bare port means loopback.")] = None
    upstream: Annotated[AddressText | None, doc("The server: the same forms, or a URL. https:// means TLS.")] = None
    cacert: Annotated[File | None, doc("CA bundle that verifies the upstream. Default: the system's.")] = None
    cert: Annotated[File | None, doc("Client certificate to show the upstream.")] = None
    key: Annotated[File | None, doc("Its private key.")] = None
    server_name: Annotated[str | None, doc("The name to expect in the upstream's certificate.")] = None
    listen_cert: Annotated[File | None, doc("End the clients' TLS here, with this certificate.")] = None
    listen_key: Annotated[File | None, doc("Its private key.")] = None
    listen_cacert: Annotated[File | None, doc("Require client certificates from this CA.")] = None
    listen_alpn: Annotated[str, doc("The ALPN protocol to prefer when the upstream is plaintext.")] = "h2"
    lend_identity: Annotated[bool, doc("Allow --cert although clients are not verified.")] = False
    keylog: Annotated[
        File | None, doc("Append the secrets of the TLS that is ended here to this file, for Wireshark or explain.")
    ] = None
    connect_timeout: Annotated[Duration, Meta(gt=0), doc("For resolving and dialling the upstream.")] = 5.0
    handshake_timeout: Annotated[Duration, Meta(gt=0), doc("For each TLS handshake that the proxy makes.")] = 10.0
    tcp_keepalive: Annotated[Duration, doc("Silence before TCP keepalive probes; 0 for none.")] = 300.0


class ListenerConfig(ListenerOptions, kw_only=True):
    name: Annotated[str, doc("This listener's name in events, metrics and rules.")] = ""


class Config(ListenerOptions, kw_only=True):
    version: Literal[1] = 1
    listeners: list[ListenerConfig] = []
    name: Annotated[str | None, doc("This proxy's name in its events. Default: the host name.")] = None
    log: Annotated[File | None, doc("Append events to this file, as JSON Lines.")] = None
    log_size: Annotated[Size, doc("Rotate the log at this size; 0 for never.")] = 100 * MIB
    log_backups: Annotated[int, Meta(ge=1, le=1000), doc("Rotated logs to keep.")] = 3
    log_calls: Annotated[bool, doc("Also log the calls that end well.")] = False
    log_keys: Annotated[bool, doc("Also log etcd keys.")] = False
    key_depth: Annotated[int, Meta(ge=0, le=32), doc("Show this many segments of a key: 2 gives /registry/pods/.")] = 0
    quiet: Annotated[bool, doc("On a terminal, show only what is not routine.")] = False
    rules: Annotated[list[File], doc("A rule file, or a built-in scenario's name. Repeatable.")] = []
    faults: Annotated[
        Literal["off", "files", "api"] | None, doc("Who may inject. Default: off, or files with --rules.")
    ] = None
    admin: Annotated[AdminText, doc("Address of /metrics, /healthz, the API and the page; or off.")] = DEFAULT_ADMIN
    admin_token: Annotated[str | None, doc("Bearer token for the API and the page. Best set as a variable.")] = None
    no_probe: Annotated[bool, doc("Never open a connection that no client asked for.")] = False
    restart_time: Annotated[Duration, doc("How long an upstream may be down before that is an error.")] = 8.0
    member_down_time: Annotated[
        Duration, doc("How long an etcd member may be down, while others serve, before that is a warning.")
    ] = 120.0
    drain_time: Annotated[Duration, doc("How long open calls may go on after SIGTERM.")] = 3.0
    limits: Limits = field(default_factory=Limits)

    @property
    def fault_mode(self) -> Literal["off", "files", "api"]:
        return self.faults or ("files" if self.rules else "off")


@dataclass(frozen=True)
class Upstream:
    """A server, and how to reach it."""

    address: Address
    tls: bool
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    server_name: str | None = None

    @property
    def expected_name(self) -> str:
        return self.server_name or self.address.host or "localhost"


def make_upstream(
    text: str,
    cacert: str | Path | None = None,
    cert: str | Path | None = None,
    key: str | Path | None = None,
    server_name: str | None = None,
) -> Upstream:
    """A TLS option without a scheme means TLS."""
    try:
        address = parse_address(text)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if address.path is None and address.port == 0:
        raise ConfigError(f"the upstream {text!r} needs a real port, not 0")
    if bool(cert) != bool(key):
        raise ConfigError("--cert and --key go together; give both or neither")
    if server_name and (server_name.startswith(".") or not server_name.isascii() or not server_name.isprintable()):
        raise ConfigError(f"--server-name {server_name!r} is not a host name")
    has_tls_options = bool(cacert or cert or server_name)
    if has_tls_options and address.tls is False:
        raise ConfigError(f"{text} is plaintext, but --cacert, --cert or --server-name was given; use https://")
    files = [Path(file) if file else None for file in (cacert, cert, key)]
    return Upstream(address, bool(address.tls or has_tls_options), files[0], files[1], files[2], server_name)
