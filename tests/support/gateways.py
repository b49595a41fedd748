"""Envoy, Traefik and Caddy as hops that speak HTTP/2 without TLS on both sides, unless told otherwise."""

import json
from typing import Any

from tests.support import net, programs
from tests.support.hops import Hop

Config = dict[str, Any]


def typed(name: str, **fields: object) -> Config:
    """An extension's configuration, by its type's name after `envoy.extensions.`."""
    return {"@type": f"type.googleapis.com/envoy.extensions.{name}", **fields}


def _socket(address: str) -> Config:
    host, port = net.split(address)
    return {"socket_address": {"address": host, "port_value": port}}


class Envoy(Hop):
    """`Envoy(etcd.address, route={"timeout": "1s"})`. Each mapping is laid over that part of the configuration.

    `manager` is the HTTP connection manager, and `filters` come before its router. `protocol` holds the cluster's
    HttpProtocolOptions. With no upstream the cluster has no endpoint. The route has no timeout unless it is given one.
    """

    def __init__(
        self,
        upstream: str | None,
        *,
        route: Config | None = None,
        manager: Config | None = None,
        filters: tuple[Config, ...] = (),
        cluster: Config | None = None,
        protocol: Config | None = None,
        listener: Config | None = None,
        prefix: str = "/",
        runtime: Config | None = None,
    ) -> None:
        program = programs.find("envoy")
        super().__init__()
        routes = [{"match": {"prefix": prefix}, "route": {"cluster": "server", "timeout": "0s", **(route or {})}}]
        manager = typed(
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="hop",
            route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
            http_filters=[
                {"name": f"filter-{number}", "typed_config": config}
                for number, config in enumerate([*filters, typed("filters.http.router.v3.Router")])
            ],
        ) | (manager or {})
        protocol = {"explicit_http_config": {"http2_protocol_options": {}}} | (protocol or {})
        endpoints = [{"lb_endpoints": [{"endpoint": {"address": _socket(upstream)}}]}] if upstream else []
        options = "upstreams.http.v3.HttpProtocolOptions"
        cluster = {
            "name": "server",
            "load_assignment": {"cluster_name": "server", "endpoints": endpoints},
            "typed_extension_protocol_options": {f"envoy.extensions.{options}": typed(options, **protocol)},
        } | (cluster or {})
        listener = {
            "address": _socket(self.address),
            "filter_chains": [{"filters": [{"name": "manager", "typed_config": manager}]}],
        } | (listener or {})
        bootstrap = {
            "static_resources": {"listeners": [listener], "clusters": [cluster]},
            "layered_runtime": {"layers": [{"name": "own", "static_layer": runtime or {}}]},
        }
        self.config = self._write("envoy.json", json.dumps(bootstrap))
        self.command = [program, "--disable-hot-restart", "--concurrency", "1", "--config-path", self.config]

    def is_ready(self) -> bool:
        return "starting main dispatch loop" in self.log() and super().is_ready()


class Traefik(Hop):
    """`Traefik(etcd.address, "transport.respondingTimeouts.readTimeout=1s")`: `options` are the entry point's.

    `transport` is the serversTransport, and `middlewares` are applied in order. With no upstream the service is empty.
    With `tls` it serves its default certificate.
    """

    def __init__(
        self,
        upstream: str | None,
        *options: str,
        scheme: str = "h2c",
        rule: str = "PathPrefix(`/`)",
        middlewares: tuple[Config, ...] = (),
        transport: Config | None = None,
        tls: bool = False,
    ) -> None:
        program = programs.find("traefik")
        super().__init__()
        named = {f"step{number}": middleware for number, middleware in enumerate(middlewares)}
        servers = [{"url": f"{scheme}://{upstream}"}] if upstream else []
        http = {
            "routers": {
                "server": {"rule": rule, "service": "server", "middlewares": list(named)}
                | ({"tls": {}} if tls else {}),
                "ready": {"rule": "Path(`/ready`)", "service": "noop@internal", "priority": 1000},
            },
            "services": {"server": {"loadBalancer": {"servers": servers, "serversTransport": "own"}}},
            "serversTransports": {"own": {"insecureSkipVerify": False, **(transport or {})}},
        } | ({"middlewares": named} if named else {})
        self.config = self._write("routes.yaml", json.dumps({"http": http}))
        self.command = [
            program,
            "--global.checkNewVersion=false",
            "--global.sendAnonymousUsage=false",
            f"--providers.file.filename={self.config}",
            "--providers.file.watch=false",
            *(f"--entryPoints.hop.{option}" for option in (f"address={self.address}", *options)),
        ]

    def is_ready(self) -> bool:
        """It listens before it has read its routes."""
        return net.request(self.address, "/ready", timeout=2).status == 418


class Caddy(Hop):
    """`Caddy(etcd.address, servers="timeouts {\\n write 1s\\n }")`. The options are lines of those Caddyfile blocks."""

    def __init__(
        self,
        upstream: str,
        *,
        servers: str = "",
        site: str = "",
        proxy: str = "",
        transport: str = "versions h2c",
    ) -> None:
        program = programs.find("caddy")
        super().__init__()
        host, port = net.split(self.address)
        self.config = self._write(
            "Caddyfile",
            f"""
            {{
                admin off
                auto_https off
                persist_config off
                servers {{
                    protocols h1 h2 h2c
                    {servers}
                }}
            }}
            http://:{port} {{
                bind {host}
                {site}
                reverse_proxy {upstream} {{
                    {proxy}
                    transport http {{
                        {transport}
                    }}
                }}
            }}
            """,
        )
        self.env = {name: str(self.directory) for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME")}
        self.command = [program, "run", "--adapter", "caddyfile", "--config", self.config]
