"""`h2scope run`."""

import os
from typing import Any

import click
from click.core import ParameterSource

from h2scope.config.options import Option, run_options


def _flag(option: Option) -> click.Option:
    help_text = option.help + (f" Default: {option.default}." if option.default else "")
    if option.is_switch:
        return click.Option([option.flag], is_flag=True, help=help_text)
    kind = click.Path() if option.metavar == "FILE" else None
    return click.Option([option.flag], type=kind, metavar=option.metavar, multiple=option.repeatable, help=help_text)


@click.command(
    "run",
    params=[
        click.Option(["--config"], type=click.Path(), metavar="FILE", help="A YAML file with any of these options."),
        *map(_flag, run_options()),
    ],
    epilog="""\b
Examples:
  h2scope run --listen 127.0.0.1:12379 --upstream 127.0.0.1:2379
  h2scope run --listen 12379 --upstream 127.0.0.1:2379 --rules too-many-pings --log events.jsonl
  h2scope run --listen 12379 --listen-cert proxy.pem --listen-key proxy-key.pem --listen-cacert ca.pem \\
      --upstream https://etcd-0:2379 --cacert ca.pem --cert client.pem --key client-key.pem
  h2scope run --config h2scope.yaml""",
)
@click.pass_context
def command(ctx: click.Context, /, config: str | None, **options: Any) -> None:
    """Relay between clients and a server, and log every RST_STREAM, GOAWAY, failed call and finding.

    Standard output has the events: as lines for people on a terminal, and otherwise as JSON Lines. Every option is also
    a variable (--listen-cert is H2SCOPE_LISTEN_CERT) and a key of the config file (listen_cert).
    """
    from h2scope.config.load import load_config

    given = {
        name: value if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }
    settings = load_config(config or os.environ.get("H2SCOPE_CONFIG") or None, given, os.environ)

    from h2scope.app.process import run_proxy

    run_proxy(settings)
