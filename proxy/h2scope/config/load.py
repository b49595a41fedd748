"""One `Config` from a file, variables and flags, each overriding the one before; and the checks across its keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from h2scope.config.address import parse_address
from h2scope.config.convert import convert, mapping
from h2scope.config.document import Node, parse_document, read_file
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config, ListenerConfig, ListenerOptions, Upstream, make_upstream
from h2scope.config.options import run_options


def load_config(
    file: str | Path | None, flags: Mapping[str, Any], variables: Mapping[str, str], defaults: Mapping[str, str] = {}
) -> Config:
    """`flags` has the options that were given: text, or for a repeatable one a list of it. `listeners` ends up full.

    `defaults` take the place of the model's own.
    """
    root = Node({}, "the command line")
    if file is not None:
        root = parse_document(read_file(file), str(file), Path(file).parent)
        root.value = dict(mapping(root, "the config file"))
    for name, text in defaults.items():
        if name != "listen" or "listeners" not in root.value:
            root.value.setdefault(name, Node(text, "the defaults"))
    for option in run_options():
        if option.name in flags:
            given, where = flags[option.name], option.flag
        elif variables.get(option.variable):
            given, where = variables[option.variable], option.variable
            given = given.split(",") if option.repeatable else given
        else:
            continue
        node = Node([Node(text.strip(), where) for text in given] if option.repeatable else given, where)
        if option.limit:
            limits = root.value.get("limits", Node(None, where))
            root.value["limits"] = _overlay(limits, "limits", {option.limit: node})
        else:
            root = _overlay(root, "the config file", {option.name: node})

    shared = {key: node for key, node in root.value.items() if _key(key) in ListenerOptions.__struct_fields__}

    def listener(node: Node, _: str) -> ListenerConfig:
        inherited = _overlay(Node(shared, node.where, node.key_places), "a listener", mapping(node, "a listener"))
        return convert(inherited, ListenerConfig, "a listener")

    config = convert(root, Config, "the config file", {ListenerConfig: listener})
    if config.listeners and config.listen:
        raise ConfigError("give either `listen` (--listen) or a list of `listeners`, not both")
    if not config.listeners:
        config.listeners = [convert(Node(shared, root.where), ListenerConfig, "a listener")]
    _name_listeners(config.listeners)
    _check(config)
    return config


def upstream_of(listener: ListenerConfig) -> Upstream:
    assert listener.upstream is not None
    return make_upstream(listener.upstream, listener.cacert, listener.cert, listener.key, listener.server_name)


def _key(written: str) -> str:
    return written.replace("-", "_")


def _overlay(node: Node, name: str, over: dict[str, Node]) -> Node:
    replaced = set(map(_key, over))
    kept = {key: child for key, child in mapping(node, name).items() if _key(key) not in replaced}
    return Node(kept | over, node.where, node.key_places)


def _name_listeners(listeners: list[ListenerConfig]) -> None:
    names = set()
    for number, listener in enumerate(listeners, 1):
        listener.name = listener.name or ("default" if len(listeners) == 1 else f"listener-{number}")
        if listener.name in names:
            raise ConfigError(f"two listeners are named {listener.name!r}")
        names.add(listener.name)


def _check(config: Config) -> None:
    if config.rules and config.faults == "off":
        raise ConfigError("--rules was given with --faults off, so no rule could fire; drop one of them")
    for listener in config.listeners:
        try:
            _check_listener(listener)
        except ConfigError as error:
            raise ConfigError(f"listener {listener.name!r}: {error}") if len(config.listeners) > 1 else error from None
    logged = [listener for listener in config.listeners if listener.keylog]
    if logged and not any(listener.listen_cert or upstream_of(listener).tls for listener in logged):
        raise ConfigError(
            "--keylog writes the secrets of TLS that h2scope ends, and it ends none here; give --listen-cert or an "
            "https:// upstream. To read a capture with a key log, use explain or sniff"
        )


def _check_listener(listener: ListenerConfig) -> None:
    if listener.listen and not listener.upstream:
        raise ConfigError("--upstream is needed, as in --upstream 127.0.0.1:2379")
    if not listener.listen or not listener.upstream:
        raise ConfigError("--listen and --upstream are both needed, as in --listen 12379 --upstream 127.0.0.1:2379")
    listen, upstream = parse_address(listener.listen), upstream_of(listener)
    if bool(listener.listen_cert) != bool(listener.listen_key):
        raise ConfigError("--listen-cert and --listen-key go together; give both or neither")
    if (listener.listen_cacert or listen.tls) and not listener.listen_cert:
        raise ConfigError("--listen-cacert, or an https:// listener, needs --listen-cert and --listen-key")
    if not (listener.listen_alpn.isascii() and 0 < len(listener.listen_alpn) < 256):
        raise ConfigError("--listen-alpn takes one protocol, such as h2 or http/1.1")
    hosts = {"127.0.0.1" if host == "localhost" else host for host in (listen.host, upstream.address.host)}
    same_host = len(hosts) == 1 or (listen.host in ("0.0.0.0", "::") and upstream.address.is_loopback)
    if same_host and (listen.port, listen.path) == (upstream.address.port, upstream.address.path):
        raise ConfigError(f"the upstream {upstream.address} is this listener itself, which would loop")
    if listener.cert and not (listener.lend_identity or listener.listen_cacert or listen.path):
        raise ConfigError(
            f"--cert would lend its identity to anyone who can reach {listen}; verify clients with --listen-cacert, "
            "listen on a Unix socket, or accept that with --lend-identity"
        )
