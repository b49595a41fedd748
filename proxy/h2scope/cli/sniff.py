"""`h2scope sniff`."""

import os
from typing import Any

import click

from h2scope.cli.run import flag_of, given_flags
from h2scope.config.convert import convert
from h2scope.config.document import Node
from h2scope.config.model import Config
from h2scope.config.options import run_options

_SHARED = {
    "name", "log", "log_size", "log_backups", "log_calls", "log_keys", "key_depth", "quiet", "admin", "admin_token",
    "restart_time", "member_down_time",
}  # fmt: skip
# Only faults hold bytes back.
_OPTIONS = [option for option in run_options() if option.name in _SHARED or option.limit not in (None, "held_bytes")]


def _config_of(flags: dict[str, Any]) -> Config:
    settings: dict[str, Node] = {}
    limits: dict[str, Node] = {}
    for option in _OPTIONS:
        if option.name in flags:
            node = Node(flags[option.name], option.flag)
        elif text := os.environ.get(option.variable):
            node = Node(text, option.variable)
        else:
            continue
        (limits if option.limit else settings)[option.limit or option.name] = node
    where = "the command line"
    return convert(Node(settings | {"limits": Node(limits, where)}, where), Config, where)


@click.command(
    "sniff",
    params=[
        click.Argument(["path"], metavar="FILE|-", type=click.Path(allow_dash=True, readable=False)),
        click.Option(
            ["--port", "ports"],
            type=click.IntRange(1, 65535),
            metavar="N",
            multiple=True,
            help="Follow only connections to this server port. Repeatable.",
        ),
        click.Option(
            ["--keylog", "keylogs"],
            type=click.Path(readable=False),
            metavar="FILE",
            multiple=True,
            help="Open TLS with the secrets in this SSLKEYLOGFILE, which may still be growing. Repeatable.",
        ),
        *map(flag_of, _OPTIONS),
    ],
    epilog="""\b
Examples:
  sudo tcpdump -i any -B 65536 -U -w - port 2379 | h2scope sniff -
  ssh etcd-0 sudo tcpdump -i any -B 65536 -U -w - port 2379 | h2scope sniff - --log events.jsonl
  h2scope sniff growing.pcapng --keylog keys.txt""",
)
@click.pass_context
def command(ctx: click.Context, /, path: str, ports: tuple[int, ...], keylogs: tuple[str, ...], **options: Any) -> None:
    """Follow a pcap or pcapng capture while it is being written, with the same output as `run`.

    It needs no privileges and sends nothing. Standard output has the events: as lines for people on a terminal, and
    otherwise as JSON Lines. The page, /metrics, `top` and `tail` use --admin. It ends with a summary when its input
    ends, or at Ctrl-C. The options that `run` has too are also variables (--admin-token is H2SCOPE_ADMIN_TOKEN).
    """
    config = _config_of(given_flags(ctx, options))

    from h2scope.app.process import run_sniffer

    run_sniffer(config, path, ports, keylogs)
