"""`h2scope`."""

import importlib
import io
import os
import sys

import click

from h2scope.config.errors import ConfigError
from h2scope.version import COMPILED, VERSION, describe_build
from h2scope.wire.text import printable

# The summaries are here so that `--help` need not import the commands.
_COMMANDS = {
    "run": "Relay between clients and a server, and log what goes wrong.",
    "sniff": "Do the same from a live packet capture, without going inline.",
    "demo": "See the whole job on a built-in gRPC service.",
    "top": "Show who loads the server behind a running proxy or sniff.",
    "tail": "Follow some of the calls that a running proxy or sniff sees.",
    "probe": "Find what a port speaks, and how far it works.",
    "explain": "Turn event logs or packet captures into an account.",
    "explore": "Run a client under faults until its bugs show.",
    "rules": "Check and write rule files; change a running proxy's rules.",
    "schema": "Print the JSON Schema of events, config files or rule files.",
    "completion": "Print the shell completion script.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"h2scope.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="""\b
Examples:
  h2scope demo
  h2scope run --listen 127.0.0.1:12379 --upstream 127.0.0.1:2379
  sudo tcpdump -i any -U -w - port 2379 | h2scope sniff -
  h2scope probe etcd.example.com:2379
  h2scope explain events.jsonl
  h2scope explore --upstream 127.0.0.1:2379 -- ./my-client {addr}

Exit status: 0 fine; 1 probe or explain found an error, or explore a bug; 2 bad usage, file or configuration.""",
)
@click.version_option(VERSION, "--version", message=describe_build(VERSION, COMPILED))
def group() -> None:
    """See, explain and reinject the HTTP/2 failures between gRPC clients and etcd or Consul."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name can hold what the locale cannot show
    try:
        status = group.main(prog_name="h2scope", standalone_mode=False)
        if sys.stdout is not None:
            sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except (ConfigError, click.ClickException) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else str(error)
        if isinstance(error, click.UsageError) and error.ctx is not None:
            message += f" See `{error.ctx.command_path} --help`."
        click.echo(f"h2scope: {printable(message)}", err=True)
        status = 2
    except click.Abort:
        status = 130
    except BrokenPipeError:
        # As in `h2scope ... | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 0
    sys.exit(status if isinstance(status, int) else 0)
