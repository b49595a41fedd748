"""`h2scope explore`."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import click

from h2scope.cli.run import BACKGROUND_OPTION, WithCommand, flag_of, given_flags, positive_seconds
from h2scope.config.errors import ConfigError
from h2scope.config.model import ListenerOptions
from h2scope.config.options import run_options
from h2scope.transport import reason
from h2scope.wire.text import printable

_EXAMPLES = """\b
Examples:
  h2scope explore --upstream 127.0.0.1:2379 -- ./my-tests --endpoint {addr} --prefix /{id}/
  h2scope explore --upstream 127.0.0.1:2379 \\
      --background 'while :; do etcdctl --endpoints {addr} put /{id}/k v; sleep 0.2; done' \\
      -- node watcher.js {addr} /{id}/

Exit status: 1 if there is a bug, 0 if there is none, and 2 if CMD fails with no fault injected.
"""
_PROXY_OPTIONS = [
    one for one in run_options() if one.name in (*ListenerOptions.__struct_fields__, "log_keys", "no_probe")
]
# Kept back from the budget, to end the last runs.
_WINDING_DOWN = 1.5
_WIDEST = 120


@click.command(
    "explore",
    cls=WithCommand,
    options_metavar="--upstream ADDR [OPTIONS] -- CMD...",
    epilog=_EXAMPLES,
    params=[
        click.Option(["--budget"], metavar="TIME", default="2m", show_default=True, help="Stop after this long."),
        click.Option(
            ["--jobs"],
            metavar="N",
            type=click.IntRange(1, 64),
            help="Runs at a time. Default: 3 for each core, up to 12.",
        ),
        BACKGROUND_OPTION,
        click.Option(["--out"], metavar="DIR", default="h2scope-bugs", show_default=True, help="For the rule files."),
        click.Option(
            ["--patience"], metavar="TIME", default="10s", show_default=True, help="How long CMD may take to recover."
        ),
        click.Option(["--strict"], is_flag=True, help="Count it as a bug if CMD fails loudly."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON object."),
        *map(flag_of, _PROXY_OPTIONS),
    ],
)
@click.pass_context
def command(
    ctx: click.Context, /, budget: str, jobs: int | None, background: tuple[str, ...], out: str, patience: str,
    strict: bool, as_json: bool, **options: Any,
) -> int:  # fmt: skip
    """Run CMD many times under faults, and write a rule file for each bug that it shows. Use a test server.

    In CMD and --background, {addr} becomes the proxy's address, and {id} a word that is new for each run.
    """
    began = time.monotonic()
    import msgspec

    from h2scope.app.command import DEFAULTS, Command
    from h2scope.builtin import CATALOGUE
    from h2scope.config.address import parse_address
    from h2scope.config.load import load_config
    from h2scope.explore import report
    from h2scope.explore.runner import Runner
    from h2scope.explore.search import Job, Search
    from h2scope.outputs.terminal import wants_colour

    if not ctx.meta["words"]:
        raise click.UsageError("Give the command to run, after `--`.")
    subject, given = Command(ctx.meta["words"], background), given_flags(ctx, options)
    seconds, waiting = positive_seconds("--budget", budget), positive_seconds("--patience", patience)
    seconds -= min(_WINDING_DOWN, seconds / 10)
    config = load_config(None, given | {"log_calls": "true", "drain_time": "0", "faults": "files"}, {}, DEFAULTS)
    listen = parse_address(config.listeners[0].listen or "")
    if listen.port or listen.path:
        if jobs not in (None, 1):
            raise ConfigError("with a fixed --listen address only one run fits at a time; leave out --jobs")
        jobs = 1
    jobs = jobs or min(12, 3 * _cores())
    _check_folder(Path(out))
    search = Search(
        CATALOGUE.role_of, jobs=jobs, budget=seconds, patience=waiting, uses_id=subject.uses_id, is_strict=strict
    )
    known: object = None

    def tell(job: Job) -> None:
        nonlocal known
        lines, profile = [report.progress(search, job)], search.profile
        if search.baseline.is_ready() and known != (known := (set(profile.habits), profile.ends)):
            lines.append(report.learned(profile))
        for line in lines:
            _say(f"{time.monotonic() - began:4.0f}s  {line}")

    _say(f"The command will run many times, {jobs} at a time, for up to {budget}. All that it writes reaches")
    _say(f"{given['upstream']}, sometimes twice, so use a test server. h2scope itself writes nothing there.")
    runner = Runner(search, config, subject, tell)
    runner.run(began, seconds)

    flags = [
        word for one in _PROXY_OPTIONS if one.name in given for word in (one.flag, given[one.name])[: 2 - one.is_switch]
    ]
    flags += [word for line in background for word in ("--background", line)]

    def reproducer(rules: Path, stop_after: int | None) -> str:
        limit = ["--stop-after", f"{stop_after}s"] if stop_after else []
        return " ".join(map(_quoted, ["h2scope", "run", *flags, "--rules", str(rules), *limit, "--", *subject.words]))

    result, files = report.conclude(search, Path(out), reproducer)
    result.duration_s, result.interrupted = round(time.monotonic() - began, 1), runner.interruption is not None
    result.error = None if result.interrupted or result.bugs else search.baseline.obstacle(is_final=True)
    unwritten = _write(files)
    if as_json:
        click.echo(msgspec.json.encode(result))
    elif result.error is None:
        width = max(60, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))
        _say("")
        click.echo("\n".join(report.render(result, sys.stdout.isatty() and wants_colour(1), width)))
    for line in f"h2scope: {problem}".splitlines() if (problem := result.error or unwritten) else ():
        _say(line)
    return 1 if result.bugs else 2 if result.error else 128 + runner.interruption if runner.interruption else 0


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone, and the processes must still be ended
        click.echo(printable(line), err=True)


def _quoted(word: str) -> str:
    """A word with a line break must still fit in one line of a comment."""
    if word.isprintable():
        return (
            word if shlex.quote(bare := word.replace("{addr}", "a").replace("{id}", "i")) == bare else shlex.quote(word)
        )
    plain = bytes(byte for byte in range(32, 127) if byte not in b"'\\")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def _check_folder(out: Path) -> None:
    """It is made only if there is a bug, but that is too late to learn that it cannot be."""
    nearest = next(place for place in (out, *out.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(f"cannot write to --out {out}: {nearest} is not a folder that can be written to")


def _write(files: dict[Path, str]) -> str | None:
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            return f"cannot write {path}: {reason(error)}"
    return None
