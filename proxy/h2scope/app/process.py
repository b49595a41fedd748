"""What `run` and `sniff` do to the process around them: signals, standard streams, descriptors and the collector."""

import contextlib
import gc
import io
import os
import resource
import shutil
import signal
import sys
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence

import trio

from h2scope.app.app import App
from h2scope.app.children import Child, adopt_orphans, bury_orphans, end_orphans
from h2scope.app.command import CannotStart, Command
from h2scope.app.memory import fitted_limits, memory_limit
from h2scope.app.station import Station
from h2scope.config.model import Config
from h2scope.outputs.screen import Screen
from h2scope.outputs.sink import Sink
from h2scope.outputs.targets import Descriptor
from h2scope.outputs.terminal import Terminal, wants_colour

_STDOUT, _STDERR = 1, 2
# As timeout(1) has it.
_STOPPED_STATUS = 124
_FLUSH_PATIENCE = 0.5
_BURIAL_INTERVAL = 10.0
_FULL_COLLECTION_INTERVAL = 60.0
# With more than this many connections and streams open, a full collection would be a noticeable pause.
_CHEAP_TO_COLLECT = 1000


def run_proxy(config: Config) -> None:
    fill_closed_streams()
    _raise_descriptor_limit()
    config.limits = fitted_limits(config, memory_limit())
    app = App(config)
    with _taking_over(app, config, _STDOUT):
        trio.run(_serve, app)


def run_sniffer(config: Config, path: str, ports: Collection[int], keylogs: Sequence[str]) -> None:
    from h2scope.app.sniffer import Sniffer  # a proxy has no use for what this loads

    fill_closed_streams()
    sniffer = Sniffer(config, path, ports, keylogs)
    with _taking_over(sniffer, config, _STDOUT):
        trio.run(_serve, sniffer)
        for note in sniffer.last_notes():
            sys.stderr.write(f"h2scope: {note}\n")
    if sniffer.failure:
        raise sniffer.failure


def run_command(config: Config, command: Command, stop_after: float) -> int:
    """Returns the command's exit status. Standard output is the command's, so the events go to standard error."""
    fill_closed_streams()
    adopt_orphans()
    config.limits = fitted_limits(config, memory_limit())
    app = command.make_app(config)
    with _taking_over(app, config, _STDERR):
        outcome = trio.run(_serve_command, app, command, stop_after)
    if isinstance(outcome, CannotStart):
        raise outcome
    return outcome


@contextlib.contextmanager
def _taking_over(app: Station, config: Config, fd: int) -> Iterator[None]:
    events = Sink("stdout" if fd == _STDOUT else "stderr", Descriptor(fd), config.limits.log_buffer)
    if os.isatty(fd):
        width, height = shutil.get_terminal_size()
        app.log.add(events, Screen(Terminal(wants_colour(fd), width), height, config.quiet, app.scope.timestamp))
    else:
        app.log.add(events)
    # Warnings, `logging` and tracebacks from libraries all end up here, and none of them may block.
    stderr = _SinkAsText(Sink("stderr", Descriptor(_STDERR), config.limits.log_buffer))
    gc.freeze()
    gc.set_threshold(2000, 2, 1 << 30)
    with contextlib.redirect_stderr(stderr):
        yield
    stderr.drain()


async def _serve(app: Station) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:

        async def obey() -> None:
            async for number in signals:
                app.reopen_log() if number == signal.SIGHUP else app.stop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(obey)
            nursery.start_soon(_collect_garbage, app)
            await app.run()
            nursery.cancel_scope.cancel()


async def _serve_command(app: App, command: Command, stop_after: float) -> int | CannotStart:
    outcome: int | CannotStart
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            try:
                async with command.running(app, apart=False, outputs=(None, None), beside=_STDERR) as (child, _):
                    _raise_descriptor_limit()  # only now, since some programs cannot cope with a high one
                    outcome = await _attend(app, child, signals, stop_after)
            except CannotStart as error:
                outcome = error
            await end_orphans()
            app.stop()
    return outcome


async def _attend(app: App, child: Child, signals: AsyncIterator[int], stop_after: float) -> int:
    """The first signal is the command's to act on. A second ends it."""
    status = _STOPPED_STATUS

    async def pass_on() -> None:
        nonlocal status
        number = await anext(signals)
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _has_the_keyboard()):
            child.popen.send_signal(number)
        status = 128 + await anext(signals)
        nursery.cancel_scope.cancel()

    async def bury() -> None:
        while True:
            await trio.sleep(_BURIAL_INTERVAL)
            bury_orphans()

    async with trio.open_nursery() as nursery:
        nursery.cancel_scope.relative_deadline = stop_after
        nursery.start_soon(pass_on)
        nursery.start_soon(bury)
        nursery.start_soon(_collect_garbage, app)
        ended = await child.wait()
        status = ended if ended >= 0 else 128 - ended
        nursery.cancel_scope.cancel()
    return status


def _has_the_keyboard() -> bool:
    """The terminal then sends Ctrl-C to the command too, which must not get it twice."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


async def _collect_garbage(app: Station) -> None:
    """A full collection walks every open stream. Connections make no cycles, so it is run only when it is cheap."""
    while True:
        await trio.sleep(_FULL_COLLECTION_INTERVAL)
        if len(app.scope.links) + app.scope.open_streams < _CHEAP_TO_COLLECT:
            gc.collect()


class _SinkAsText(io.StringIO):
    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self._sink = sink

    def write(self, text: str) -> int:
        if text and self._sink.has_room():
            self._sink.put(text.encode("utf-8", "backslashreplace"))
        return len(text)

    def drain(self) -> None:
        """Unlike `flush`, which libraries call, it waits a moment for the sink."""
        deadline = time.monotonic() + _FLUSH_PATIENCE
        while not self._sink.idle() and time.monotonic() < deadline:
            time.sleep(0.005)


def fill_closed_streams() -> None:
    """If standard output were closed, a client's socket could take its number and be sent the log."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(fd)


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
