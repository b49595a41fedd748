"""`h2scope rules`."""

import json
from typing import Any
from urllib.parse import quote

import click

from h2scope.cli.admin_client import call_admin, on_running_proxy
from h2scope.config.errors import ConfigError
from h2scope.wire.text import printable


@click.group(
    "rules",
    epilog="""\b
Examples:
  h2scope rules scenarios
  h2scope rules check my-rules.yaml
  h2scope rules from-log events.jsonl > replay.yaml
  h2scope rules add replay.yaml           the proxy must run with --faults api
  h2scope rules list""",
)
def command() -> None:
    """Check and write rule files, and change the rules of a running proxy."""


@command.command()
@click.argument("files", nargs=-1, required=True, type=click.Path())
@click.pass_context
def check(ctx: click.Context, files: tuple[str, ...]) -> None:
    """Say whether rule files load, what they hold, and which rules can never fire."""
    from h2scope.builtin import CATALOGUE
    from h2scope.config.rules import load_rules
    from h2scope.rules.book import API_LIFETIME, RuleBook, RuleRefused, moment_text
    from h2scope.rules.doubts import outlives
    from h2scope.state.scope import Scope
    from h2scope.state.units import counted

    failed = False
    for name in files:
        book = RuleBook(Scope(""), "files", CATALOGUE.shapes, CATALOGUE.methods)
        try:
            rule_file = load_rules(name)
            book.load({name: rule_file}, 0.0)
        except (ConfigError, RuleRefused) as error:
            click.echo(f"h2scope: {printable(str(error))}", err=True)
            failed = True
            continue
        warnings = [
            f"{armed.name} {doubt}"
            for armed in book.rules
            for doubt in filter(None, [*armed.doubts, outlives(armed.rule, API_LIFETIME)])
        ]
        but = f", {counted(len(warnings), 'warning')}" if warnings else ""
        _say(f"{name}: ok, {counted(len(rule_file.rules), 'rule')}{but}")
        for rule in rule_file.rules:
            calls = ", ".join(rule.match.method or rule.match.path) or "anything"
            _say(f"  {rule.name}: {', '.join(fault.name for fault in rule.do)} at {moment_text(rule)}, on {calls}")
        for warning in warnings:
            _say(f"  warning: {warning}")
    ctx.exit(2 if failed else 0)


@command.command()
def schema() -> None:
    """Print the JSON Schema of rule files, for editors."""
    from h2scope.cli.schema import print_schema

    print_schema("rules")


@command.command()
@click.argument("name", required=False)
def scenarios(name: str | None) -> None:
    """List the built-in scenarios, or print one to adapt."""
    from h2scope.config.document import read_file
    from h2scope.config.rules import locate_rules, scenario_summaries

    if name is not None:
        click.echo(read_file(locate_rules(name)), nl=False)
        return
    summaries = scenario_summaries()
    widest = max(map(len, summaries))
    for each, summary in summaries.items():
        _say(f"{each:<{widest}}  {summary}")


@command.command("from-log")
@click.argument("log", type=click.Path(allow_dash=True))
def from_log(log: str) -> None:
    """Print a rule file that makes a log's failures happen again."""
    from h2scope.explain.logs import LogStats, read_events
    from h2scope.rules.from_events import rule_file_text

    stats = LogStats()
    text = rule_file_text(read_events(log, stats), log)
    if stats.unreadable and not stats.events:
        raise ConfigError(f"{log} holds no h2scope events")
    if stats.unreadable:
        text = f"# {stats.unreadable} lines of the log could not be read.\n{text}"
    click.echo(text, nl=False)


@command.command()
@click.argument("file", type=click.Path())
@on_running_proxy
def add(file: str, admin: str, admin_token: str | None) -> None:
    """Arm a rule file or scenario on a running proxy.

    A rule without `for` expires after ten minutes.
    """
    from h2scope.config.rules import rules_as_json

    _show(call_admin(admin, admin_token, "POST", "/api/rules", rules_as_json(file)), "Added")


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the API's answer.")
@on_running_proxy
def list_rules(as_json: bool, admin: str, admin_token: str | None) -> None:
    """Show a running proxy's rules, and how often each matched and fired."""

    answer = call_admin(admin, admin_token, "GET", "/api/rules")
    click.echo(json.dumps(answer, indent=2)) if as_json else _show(answer, None)


@command.command()
@click.argument("name")
@on_running_proxy
def remove(name: str, admin: str, admin_token: str | None) -> None:
    """Remove one added rule. What it was holding back is passed on."""

    _show(call_admin(admin, admin_token, "DELETE", f"/api/rules/{quote(name, safe='')}"), "Removed")


@command.command()
@on_running_proxy
def clear(admin: str, admin_token: str | None) -> None:
    """Remove every added rule. Rules from --rules files stay."""

    _show(call_admin(admin, admin_token, "DELETE", "/api/rules"), "Removed")


def _show(answer: dict[str, Any], did: str | None) -> None:
    from h2scope.state.units import format_duration

    _say(f"Proxy {answer['proxy']} at {answer['address']} (--faults {answer['faults']})")
    if did:
        _say(f"{did}: {', '.join(answer['changed']) or 'nothing'}")
    if not answer["rules"]:
        _say("It has no rules.")
        return
    columns = ("name", "at", "do", "matched", "fired", "state", "expires", "source")
    rows = [[column.upper() for column in columns]]
    for rule in answer["rules"]:
        faults = ", ".join(rule["faults"]) + (" (dry run)" if rule["dry_run"] else "")
        expires = format_duration(round(rule["expires_in_s"])) if rule["expires_in_s"] else "-"
        cells = rule | {"do": faults, "expires": expires}
        rows.append([str(cells[column]) for column in columns])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for rule in answer["rules"]:
        if rule["note"]:
            _say(f"warning: {rule['name']} {rule['note']}")


def _say(line: str) -> None:
    click.echo(printable(line))
