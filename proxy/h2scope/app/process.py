"""What `h2scope run` does to the process around an `App`: signals, standard streams, descriptors and the collector."""

import contextlib
import gc
import io
import os
import resource
import shutil
import signal

import trio

from h2scope.app.app import App
from h2scope.config.model import Config
from h2scope.outputs.screen import Screen
from h2scope.outputs.sink import Sink
from h2scope.outputs.targets import Descriptor
from h2scope.outputs.terminal import Terminal, wants_colour

_STDOUT, _STDERR = 1, 2
_FULL_COLLECTION_INTERVAL = 60.0
# With more than this many connections and streams open, a full collection would be a noticeable pause.
_CHEAP_TO_COLLECT = 1000


def run_proxy(config: Config) -> None:
    _fill_closed_streams()
    _raise_descriptor_limit()
    app = App(config)
    stdout = Sink("stdout", Descriptor(_STDOUT), config.limits.log_buffer)
    if os.isatty(_STDOUT):
        width, height = shutil.get_terminal_size()
        app.log.add(stdout, Screen(Terminal(wants_colour(_STDOUT), width), height, config.quiet, app.scope.timestamp))
    else:
        app.log.add(stdout)
    # Warnings, `logging` and tracebacks from libraries all end up here, and none of them may block.
    stderr = _SinkAsText(Sink("stderr", Descriptor(_STDERR), config.limits.log_buffer))
    gc.freeze()
    gc.set_threshold(2000, 2, 1 << 30)
    with contextlib.redirect_stderr(stderr):
        trio.run(_serve, app)


async def _serve(app: App) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:

        async def obey() -> None:
            async for number in signals:
                app.reopen_log() if number == signal.SIGHUP else app.stop()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(obey)
            nursery.start_soon(_collect_garbage, app)
            await app.run()
            nursery.cancel_scope.cancel()


async def _collect_garbage(app: App) -> None:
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


def _fill_closed_streams() -> None:
    """If standard output were closed, a client's socket could take its number and be sent the log."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        pass
    os.close(fd)


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
