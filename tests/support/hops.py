"""nginx, HAProxy and nghttpx as one-worker hops in front of a plaintext or TLS upstream."""

from pathlib import Path

from tests.support import net, programs
from tests.support.certs import Identity
from tests.support.process import Process


class Hop(Process):
    def __init__(self) -> None:
        super().__init__()
        self.address = net.free_address()

    def is_ready(self) -> bool:
        return net.is_listening(self.address)

    def _write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        return path


class Nginx(Hop):
    """`Nginx(etcd.address, location="grpc_read_timeout 1s;")` passes gRPC on; with no upstream `location` is all.

    `server` and `http` go into those blocks and `listen` follows the address. `upstream` may be a `grpcs://` URL.
    With `master`, SIGHUP reloads it and SIGQUIT drains it, but `pid` is then not the process that does the work.
    """

    def __init__(
        self,
        upstream: str | None = None,
        *,
        location: str = "",
        server: str = "",
        http: str = "",
        listen: str = "http2",
        tls: Identity | None = None,
        master: bool = False,
    ) -> None:
        program = programs.find("nginx")
        super().__init__()
        if upstream:
            location = f"grpc_pass {upstream}; {location}"
        if tls:
            listen = f"ssl {listen}"
            server = f"ssl_certificate {tls.cert}; ssl_certificate_key {tls.key}; {server}"
        temporary = " ".join(
            f"{kind}_temp_path {self.directory}/{kind};"
            for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        self.directory.chmod(0o755)  # workers drop root
        self.config = self._write(
            "nginx.conf",
            f"""
            daemon off; master_process {"on" if master else "off"}; worker_processes 1;
            pid {self.directory}/nginx.pid; error_log stderr notice;
            events {{ worker_connections 4096; }}
            http {{
                access_log off; {temporary}
                {http}
                server {{
                    listen {self.address} {listen};
                    {server}
                    location / {{ {location} }}
                }}
            }}
            """,
        )
        self.command = [program, "-p", self.directory, "-e", "stderr", "-c", self.config]


class HAProxy(Hop):
    """HTTP/2 on both sides by default. `bind` and `server` follow the addresses; `settings` are lines of the proxy
    section, such as `timeout server 1s`; `tuning` are lines of the global one, and `more` are further sections.
    """

    def __init__(
        self,
        upstream: str | None = None,
        *,
        mode: str = "http",
        bind: str | None = None,
        server: str | None = None,
        settings: str = "",
        tuning: str = "",
        more: str = "",
        connections: int = 400,
    ) -> None:
        program = programs.find("haproxy")
        super().__init__()
        plain = "proto h2" if mode == "http" else ""
        backend = f"server upstream {upstream} {plain if server is None else server}" if upstream else ""
        self.config = self._write(
            "haproxy.cfg",
            f"""
            global
                nbthread 1
                maxconn {connections}
                {tuning}
            defaults
                mode {mode}
                timeout connect 5s
                timeout client 1h
                timeout server 1h
            listen hop
                bind {self.address} {plain if bind is None else bind}
                {settings}
                {backend}
            {more}
            \n""",
        )
        self.command = [program, "-db", "-f", self.config]


class Nghttpx(Hop):
    """HTTP/2 on both sides by default. `backend` holds the backend's parameters; `flags` are added as they are."""

    def __init__(self, upstream: str, *flags: str, backend: str = "proto=h2", tls: Identity | None = None) -> None:
        program = programs.find("nghttpx")
        super().__init__()
        self.command = [
            program,
            f"--conf={self._write('nghttpx.conf', '')}",
            "--single-process",
            "--single-thread",
            "--no-ocsp",
            "--frontend={},{}".format(*net.split(self.address)) + ("" if tls else ";no-tls"),
            "--backend={},{};;".format(*net.split(upstream)) + backend,
            *flags,
            *([tls.key, tls.cert] if tls else []),
        ]
