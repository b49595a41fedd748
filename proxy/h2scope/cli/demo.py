"""`h2scope demo`."""

import contextlib
import os
import shutil
import signal

import click


@click.command("demo", epilog="\b\nExamples:\n  h2scope demo\n  h2scope demo --serve")
@click.option("--serve", is_flag=True, help="Keep the traffic running behind the live page, until Ctrl-C.")
@click.option("--admin", default="127.0.0.1:9379", show_default=True, metavar="ADDR", help="The page's address.")
def command(serve: bool, admin: str) -> None:
    """Show a real reset, a real GOAWAY, an injected fault and a TLS mismatch, on a built-in gRPC service."""
    # grpcio would print its own account of each failure over ours.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from h2scope.api import Proxy
    from h2scope.demo import service
    from h2scope.demo.tour import Tour
    from h2scope.outputs.terminal import wants_colour

    width = max(80, shutil.get_terminal_size((120, 24)).columns)
    with service.serve() as upstream, Proxy(upstream, name="demo", admin=admin if serve else "off") as proxy:
        click.echo(f"A grpcio client  ->  h2scope on {proxy.address}  ->  a grpcio service on {upstream}")
        tour = Tour(proxy, click.echo, wants_colour(1), width)
        tour.run()
        if serve:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt):
                click.echo(f"\nThe live page is at http://{proxy.admin_address}/  Ctrl-C stops it.")
                tour.keep_going()
