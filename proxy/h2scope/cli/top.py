"""`h2scope top`."""

import shutil
import sys
import time
from collections import deque
from collections.abc import Callable
from datetime import datetime
from operator import attrgetter
from urllib.parse import urlencode

import click
import msgspec

from h2scope.cli.admin_client import call_admin, on_running_proxy
from h2scope.config.errors import ConfigError
from h2scope.outputs.top import ALL_ROWS, GROUPINGS, Top, top_between, top_lines
from h2scope.state.ledger import key_of
from h2scope.state.units import format_duration, parse_duration
from h2scope.wire.text import printable

_REFRESH = 1.0
_RATE_OVER = 5
_ORDERS = {"calls": "calls", "errors": "errors", "bytes": "bytes", "time": "time_s", "watches": "watches"}
_ROWS_PRINTED = 30
_HOME, _CLEAR_LINE, _CLEAR_REST = "\x1b[H", "\x1b[K", "\x1b[J"


@click.command(
    "top",
    epilog="""\b
Examples:
  h2scope top                          who has loaded the server; it refreshes on a terminal
  h2scope top --by method --for 10s    what is called in the next ten seconds
  h2scope top --by prefix --json       the proxy must run with --key-depth""",
)
@click.option("--by", type=click.Choice(GROUPINGS), default="client", show_default=True, help="What a row is.")
@click.option("--for", "window", metavar="TIME", help="Count only what passes from now for this long, and print it.")
@click.option("--listener", metavar="NAME", help="Count only this listener's calls.")
@click.option("--rows", type=click.IntRange(1), metavar="N", help="Print this many rows. JSON has them all.")
@click.option("--sort", type=click.Choice(list(_ORDERS)), help="Order by this column, and not by weight.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@on_running_proxy
def command(
    by: str, window: str | None, listener: str | None, rows: int | None, sort: str | None, as_json: bool, admin: str,
    admin_token: str | None,
) -> None:  # fmt: skip
    """Show who loads the server behind a running proxy: calls, errors, bytes, time and open watches, heaviest first.

    Without --for, the counts are those since the proxy started.
    """
    try:
        seconds = None if window is None else parse_duration(window)
    except ValueError as error:
        raise ConfigError(f"--for: {error}") from None
    path = "/api/top?" + urlencode({"by": by, "listener": listener or ""})

    def read() -> Top:
        return msgspec.convert(call_admin(admin, admin_token, "GET", path, has=("by", "rows", "total")), Top)

    top = read()
    if seconds is not None:
        time.sleep(seconds)
        before, top = top, read()
        if _has_restarted(before, top):
            raise ConfigError("the proxy was restarted meanwhile, so the counts of that time are lost")
        top = top_between(before, top)
    if sort is not None:
        top.rows.sort(key=attrgetter(_ORDERS[sort]), reverse=True)
    if as_json:
        click.echo(msgspec.json.encode(top))
    elif seconds is None and sort is None and sys.stdout.isatty():
        _keep_refreshing(top, read, rows)
    else:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else ALL_ROWS
        click.echo("\n".join([_title(top), *top_lines(top, width, rows or _ROWS_PRINTED)]))


def _keep_refreshing(top: Top, read: Callable[[], Top], rows: int | None) -> None:
    readings, trouble = deque([top], maxlen=_RATE_OVER + 1), ""
    while True:
        first, top = readings[0], readings[-1]
        seconds = _seconds(first.until, top.until)
        added = top_between(first, top).rows if seconds > 0 else []
        rates = {key_of(row): (row.calls / seconds, row.bytes / seconds) for row in added}
        width, height = shutil.get_terminal_size()
        lines = top_lines(top, width, rows or max(1, height - 8), rates if seconds > 0 else None)
        screen = [trouble or _title(top), *lines]
        click.echo(_HOME + "".join(f"{line}{_CLEAR_LINE}\n" for line in screen) + _CLEAR_REST, nl=False, color=True)
        time.sleep(_REFRESH)
        try:
            latest, trouble = read(), ""
        except ConfigError as error:
            trouble = printable(f"NOT LIVE, this is from {top.until[11:19]} UTC: {error}")
            continue
        if _has_restarted(top, latest):
            readings.clear()
        readings.append(latest)


def _title(top: Top) -> str:
    covered = format_duration(round(_seconds(top.since, top.until), 1))
    return printable(f"{top.proxy}: {top.total.calls:,} calls in the {covered} until {top.until[11:19]} UTC")


def _has_restarted(before: Top, after: Top) -> bool:
    """Its start can also move a little, with the wall clock."""
    return after.since >= before.until or after.total.calls < before.total.calls


def _seconds(since: str, until: str) -> float:
    return (datetime.fromisoformat(until) - datetime.fromisoformat(since)).total_seconds()
