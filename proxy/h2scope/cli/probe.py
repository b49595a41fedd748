"""`h2scope probe`."""

import os
import shutil
import sys

import click

from h2scope.config.errors import ConfigError

_EXAMPLES = """\b
Examples:
  h2scope probe 127.0.0.1:2379
  h2scope probe https://etcd-0:2379 --cacert ca.pem --cert client.pem --key client-key.pem
  h2scope probe 127.0.0.1:2379 --cluster      every member that etcd lists
  h2scope probe consul-server:8300 --json

\b
A login comes from a variable, or from a NAME=VALUE line of --login-file:
  H2SCOPE_ETCD_USER      NAME:PASSWORD
  H2SCOPE_CONSUL_TOKEN   an ACL token
  H2SCOPE_BEARER_TOKEN   for other gRPC servers

Exit status: 1 if there is a finding of severity error, 2 for a bad address or file, else 0.
"""
_WIDEST = 120
_LONGEST_TIMEOUT = 60.0


@click.command("probe", epilog=_EXAMPLES, short_help="Find out what a port speaks, and how far it works.")
@click.argument("address", metavar="ADDR")
@click.option("--cacert", metavar="FILE", help="CA bundle that verifies the server. Default: the system's.")
@click.option("--cert", metavar="FILE", help="Client certificate to show the server.")
@click.option("--key", metavar="FILE", help="Its private key.")
@click.option("--server-name", metavar="NAME", help="The name to expect in the server's certificate.")
@click.option("--cluster", is_flag=True, help="Also probe the client and peer URLs of every etcd member.")
@click.option("--login-file", metavar="FILE", help="A file that holds a login; see below.")
@click.option("--timeout", metavar="DURATION", default="2s", show_default=True, help="How long one step may wait.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    address: str, cluster: bool, login_file: str | None, timeout: str, as_json: bool, **tls_options: str | None
) -> None:
    """Check ADDR step by step, from DNS to a read through etcd's quorum; then say what it is and how to connect.

    ADDR is host:port, [v6]:port, unix:PATH or a URL. The probe only reads, and without --cluster contacts nothing else.
    """
    import msgspec
    import trio

    from h2scope.builtin import CATALOGUE
    from h2scope.config.model import make_upstream
    from h2scope.outputs.terminal import render_finding, wants_colour
    from h2scope.probe.login import BEARER, read_logins
    from h2scope.probe.report import checklist_lines, report_of
    from h2scope.probe.runner import probe

    upstream = make_upstream(address, **tls_options)
    kinds = [system.survey.login_kind for system in CATALOGUE.systems if system.survey.login_kind]
    logins = read_logins([*kinds, BEARER], os.environ, login_file)
    facts = trio.run(probe, upstream, CATALOGUE, _seconds(timeout), cluster, logins)
    report = report_of(facts, CATALOGUE.rows, cluster)
    if as_json:
        click.echo(msgspec.json.encode(report))
    else:
        colour = sys.stdout.isatty() and wants_colour(sys.stdout.fileno())
        width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
        for line in checklist_lines(report, lambda text, fg: click.style(text, fg=fg) if colour else text, width):
            click.echo(line)
        for finding in report.findings:
            click.echo("\n" + render_finding(finding, colour, width).rstrip())
        if cluster and not report.members:
            click.echo("\nNo member list could be read, so --cluster checked nothing more.")
    sys.exit(1 if any(finding.severity == "error" for finding in report.findings) else 0)


def _seconds(timeout: str) -> float:
    from h2scope.state.units import parse_duration

    try:
        seconds = parse_duration(timeout)
    except ValueError as error:
        raise ConfigError(f"--timeout: {error}") from None
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise ConfigError(f"--timeout must be above 0 and at most {_LONGEST_TIMEOUT:g}s")
    return seconds
