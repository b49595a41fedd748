"""`h2scope explain`."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING

import click

from h2scope.config.errors import ConfigError

if TYPE_CHECKING:
    from h2scope.explain.account import Account

_EXAMPLES = """\b
Examples:
  h2scope explain h2scope.log
  h2scope explain front.log back.log          which side of the hop did it?
  kubectl logs -l app=etcd -c h2scope --prefix --tail=-1 | h2scope explain -
  tcpdump -i any -w rpc.pcap port 8300; h2scope explain rpc.pcap
  h2scope explain tls.pcap --keylog keys.log
  h2scope explain h2scope.log --since 14:05 --until 14:20
  h2scope explain h2scope.log* --html report.html

Exit status: 1 if there is a finding of severity error, 2 for an input that cannot be read, else 0.
"""
_WORTH_A_PROGRESS_BAR = 4 << 20
_WIDEST = 120


@click.command("explain", epilog=_EXAMPLES, short_help="Turn event logs or packet captures into a short account.")
@click.argument("files", nargs=-1, metavar="FILE...")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object; for captures it has the events too.")
@click.option("--html", metavar="FILE", help="Also write a report that opens in a browser; - prints only the report.")
@click.option(
    "--since",
    metavar="TIME",
    help="Count only what happened from then on: 2026-03-01T14:05:00Z, 14:05, or 10m back from the input's end. "
    "A time without a zone is UTC.",
)
@click.option("--until", metavar="TIME", help="Count only what happened up to then, written likewise.")
@click.option(
    "--port",
    "ports",
    multiple=True,
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Captures: read only the connections to this server port. Repeatable.",
)
@click.option(
    "--keylog",
    "keylogs",
    multiple=True,
    type=click.Path(),
    metavar="FILE",
    help="Captures: open TLS with the secrets in this file, as SSLKEYLOGFILE writes them. Repeatable.",
)
@click.option("--log-calls", is_flag=True, help="Captures: also list the calls that end well.")
@click.option("--log-keys", is_flag=True, help="Captures: also show etcd keys.")
@click.option(
    "--key-depth",
    type=click.IntRange(0, 32),
    default=0,
    metavar="N",
    help="Captures: show this many segments of a key; 2 gives /registry/pods/.",
)
def command(
    files: tuple[str, ...],
    as_json: bool,
    html: str | None,
    since: str | None,
    until: str | None,
    ports: tuple[int, ...],
    keylogs: tuple[str, ...],
    log_calls: bool,
    log_keys: bool,
    key_depth: int,
) -> None:
    """Tell what happened: incidents in order, cause before consequence, routine noise counted and left out.

    Each FILE is an event log or a pcap or pcapng capture, gzipped or not; - is standard input. Given logs or captures
    from both sides of a mesh or load balancer, it says which side made each reset.
    """
    from h2scope import events
    from h2scope.explain.reading import Reading
    from h2scope.explain.window import AskedWindow

    if not files and (sys.stdin is None or sys.stdin.isatty()):
        raise ConfigError("explain needs a log or a capture, such as: h2scope explain h2scope.log")
    files = files or ("-",)
    window = None if since is None and until is None else AskedWindow(since, until)
    reading = Reading(ports, log_calls, log_keys, key_depth, window, keylogs)
    if html:
        from h2scope.explain.selection import Selection

        _check_report_path(html, files, as_json)
        selection = Selection()
        reading.on_entry, reading.on_inferred = selection.add, selection.count
    # A capture can hold more events than memory.
    with tempfile.SpooledTemporaryFile(8 << 20) as captured:
        if as_json:
            reading.on_captured = lambda event: _spool(captured, events.encode(event))
        with _progress(files) as reading.on_read:
            account, witnesses = reading.account_of(files)
        if html:
            _write_report(html, selection.html(account, witnesses))
        if as_json:
            _print_json(account, captured)
        elif html != "-":
            _print_text(account, html)
    if any(finding.severity == "error" for finding in account.findings):
        sys.exit(1)


def _write_report(path: str, report: bytes) -> None:
    try:
        with click.open_file(path, "wb") as file:
            file.write(report)
            file.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _check_report_path(path: str, inputs: tuple[str, ...], as_json: bool) -> None:
    if path == "-":
        if as_json:
            raise ConfigError("--html - and --json would both print; give the report a file's name")
        return
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ConfigError(f"cannot write {path}: its folder does not exist")
    # `--html *.log` would take the first log for the report's name.
    if os.path.isfile(path) and not path.lower().endswith((".html", ".htm")) and os.path.getsize(path):
        raise ConfigError(f"--html would overwrite {path}; give the report a name that ends in .html")
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise ConfigError(f"--html would overwrite {path}, which is also an input")


def _spool(file: IO[bytes], line: bytes) -> None:
    try:
        file.write((b",\n" if file.tell() else b"\n") + line)
    except OSError as error:
        raise ConfigError(f"no room for a temporary file ({error.strerror}); point TMPDIR elsewhere") from None


@contextmanager
def _progress(files: tuple[str, ...]) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal's standard error. Gives the function to call with each number of bytes read."""
    total = sum(map(os.path.getsize, files)) if all(map(os.path.isfile, files)) else None
    is_quick = total is not None and total < _WORTH_A_PROGRESS_BAR and not any(file.endswith(".gz") for file in files)
    if is_quick or not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda size: None
        return
    # Without a total, the bar only shows that it is moving.
    with click.progressbar(None if total else itertools.count(), total, "Reading", file=sys.stderr) as bar:
        yield bar.update


def _print_json(account: Account, captured: IO[bytes]) -> None:
    import msgspec

    from h2scope.explain.telling import in_order

    out = sys.stdout.buffer
    text = msgspec.json.encode(msgspec.structs.replace(account, findings=in_order(account)))
    if any(source.kind == "capture" for source in account.inputs):
        out.write(text[:-1] + b',"events":[')
        captured.seek(0)
        shutil.copyfileobj(captured, out)
        text = b"]}"
    out.write(text + b"\n")
    out.flush()


def _print_text(account: Account, html: str | None) -> None:
    from h2scope.explain.render import Renderer
    from h2scope.outputs.terminal import wants_colour

    colour = sys.stdout.isatty() and wants_colour(sys.stdout.fileno())
    width = max(60, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))
    text = Renderer(account, colour, width).text() + (f"\n\nWrote {html}" if html else "")
    click.echo(text.encode(sys.stdout.encoding or "utf-8", "backslashreplace"))
