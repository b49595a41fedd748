"""`h2scope tail`."""

from urllib.parse import urlencode

import click

from h2scope import events
from h2scope.cli.admin_client import follow_admin, on_running_proxy
from h2scope.config.errors import ConfigError
from h2scope.state.callers import Caller
from h2scope.state.units import format_duration, format_size
from h2scope.wire.text import printable


@click.command(
    "tail",
    epilog="""\b
Examples:
  h2scope tail --slower-than 100ms
  h2scope tail --client '10.0.3.*' --method Range
  h2scope tail --key /registry/pods/ --json""",
)
@click.option("--client", metavar="GLOB", help="Its certificate's subject, its address or its user agent.")
@click.option("--method", metavar="GLOB", help="A whole name, or its end: Range, KV/*, /v1/kv.")
@click.option("--key", metavar="PREFIX", help="The start of the request's first key.")
@click.option("--slower-than", metavar="TIME", help="Only calls that took longer, and that are not meant to last.")
@click.option("--listener", metavar="NAME", help="Only this listener's calls.")
@click.option("--json", "as_json", is_flag=True, help="Print `call` events as JSON Lines.")
@on_running_proxy
def command(as_json: bool, admin: str, admin_token: str | None, **filters: str | None) -> None:
    """Follow the calls of a running proxy, each as it ends. A call must pass every filter that is given."""
    query = urlencode({name: value for name, value in filters.items() if value}, errors="surrogateescape")
    for line in follow_admin(admin, admin_token, f"/api/tail?{query}"):
        if line.startswith(b": following"):
            click.echo(printable(f"h2scope{line.decode(errors='replace').strip()}"), err=True)
        elif line.startswith(b"data: ") and line.endswith(b"\n"):
            data = line.removeprefix(b"data: ").rstrip()
            click.echo(data if as_json else printable(_line_of(events.decode(data))))
    raise ConfigError("the proxy has stopped, or this output was not read for 10 s")


def _line_of(event: events.Event) -> str:
    if not isinstance(event, events.Call):
        return f"{event.time[11:23]}  {getattr(event, 'count', 0):,} calls came faster than they were read here"
    status = event.status if event.grpc or event.http_status is None else f"HTTP {event.http_status}"
    parts = [
        event.method + " (inferred)" * event.method_inferred,
        event.status_inferred and "(status inferred)",
        event.joined_late and "(seen only in part)",
        event.detail.get("key") or event.detail.get("prefix"),
        f"{format_size(event.request.bytes)} up, {format_size(event.response.bytes)} down",
        Caller(event.client_subject or "", event.client or "", event.user_agent or ""),
        event.listener != "default" and f"on {event.listener}",
        event.trace_id and f"trace {event.trace_id}",
        event.request_id and f"request {event.request_id}",
        event.message,
    ]
    text = "  ".join(str(part) for part in parts if part)
    return f"{event.time[11:23]}  {format_duration(event.duration_s):>7}  {status:<8}  {text}"
