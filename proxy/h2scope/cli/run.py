"""`h2scope run`."""

import math
import os
from typing import Any

import click
from click.core import ParameterSource

from h2scope.config.errors import ConfigError
from h2scope.config.options import Option, run_options
from h2scope.state.units import parse_duration
from h2scope.wire.text import printable

BACKGROUND_OPTION = click.Option(
    ["--background"],
    metavar="CMD",
    multiple=True,
    help="A shell command that runs beside CMD, such as a writer. Its traffic gets no faults. Repeatable.",
)


def flag_of(option: Option) -> click.Option:
    help_text = option.help + (f" Default: {option.default}." if option.default else "")
    if option.is_switch:
        return click.Option([option.flag], is_flag=True, help=help_text)
    kind = click.Path() if option.metavar == "FILE" else None
    return click.Option([option.flag], type=kind, metavar=option.metavar, multiple=option.repeatable, help=help_text)


def given_flags(ctx: click.Context, options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if isinstance(value, tuple) else str(value)
        for name, value in options.items()
        if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    }


def positive_seconds(flag: str, text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None
    if not seconds:
        raise ConfigError(f"{flag} must be above 0")
    return seconds


class WithCommand(click.Command):
    """Takes what follows `--` as `ctx.meta["words"]`. A stray word before it is still a mistake, and is never run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["words"] = tuple(args[cut + 1 :])
        if cut == len(args) - 1 and not ctx.resilient_parsing:
            raise click.UsageError("No command follows `--`.", ctx)
        ctx.allow_extra_args = True
        if (stray := super().parse_args(ctx, args[:cut])) and not ctx.resilient_parsing:
            raise click.UsageError(f"Got unexpected extra argument ({stray[0]}). A command to run follows `--`.", ctx)
        return []


@click.command(
    "run",
    cls=WithCommand,
    options_metavar="[OPTIONS] [-- CMD...]",
    params=[
        click.Option(["--config"], type=click.Path(), metavar="FILE", help="A YAML file with any of these options."),
        *map(flag_of, run_options()),
        BACKGROUND_OPTION,
        click.Option(["--stop-after"], metavar="TIME", help="End CMD after this long, and exit with status 124."),
    ],
    epilog="""\b
Examples:
  h2scope run --listen 127.0.0.1:12379 --upstream 127.0.0.1:2379
  h2scope run --listen 12379 --upstream 127.0.0.1:2379 --rules too-many-pings --log events.jsonl
  h2scope run --listen 12379 --listen-cert proxy.pem --listen-key proxy-key.pem --listen-cacert ca.pem \\
      --upstream https://etcd-0:2379 --cacert ca.pem --cert client.pem --key client-key.pem
  h2scope run --config h2scope.yaml
  h2scope run --upstream 127.0.0.1:2379 --rules no-leader -- etcdctl --endpoints {addr} get /{id}/key""",
)
@click.pass_context
def command(
    ctx: click.Context, /, config: str | None, background: tuple[str, ...], stop_after: str | None, **options: Any
) -> int:
    """Relay between clients and a server, and log every RST_STREAM, GOAWAY, failed call and finding.

    Standard output has the events: as lines for people on a terminal, and otherwise as JSON Lines. Every option is also
    a variable (--listen-cert is H2SCOPE_LISTEN_CERT) and a key of the config file (listen_cert).

    With CMD, it starts, runs CMD, stops, and exits with the status of CMD. {addr} becomes the proxy's address and {id}
    a new word. The events then go to standard error, --listen defaults to a free port, and --admin to off.
    """
    from h2scope.config.load import load_config

    file, given = config or os.environ.get("H2SCOPE_CONFIG") or None, given_flags(ctx, options)
    if not ctx.meta["words"]:
        if background or stop_after:
            raise click.UsageError("--background and --stop-after need a command, after `--`.")
        settings = load_config(file, given, os.environ)

        from h2scope.app.process import run_proxy

        run_proxy(settings)
        return 0

    from h2scope.app.command import DEFAULTS, CannotStart, Command
    from h2scope.app.process import run_command

    seconds = math.inf if stop_after is None else positive_seconds("--stop-after", stop_after)
    try:
        return run_command(
            load_config(file, given, os.environ, DEFAULTS), Command(ctx.meta["words"], background), seconds
        )
    except CannotStart as error:
        click.echo(f"h2scope: {printable(str(error))}", err=True)
        return error.status
