"""Runs the search's jobs, each with a proxy and processes of its own."""

import json
import os
import signal
import time
from collections.abc import Callable

import trio

from h2scope.app.app import App
from h2scope.app.children import adopt_orphans, end_orphans
from h2scope.app.command import BACKGROUND, Command
from h2scope.app.process import fill_closed_streams
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config
from h2scope.config.rules import parse_rules
from h2scope.explore.experiments import RULE_NAME
from h2scope.explore.search import Job, Search
from h2scope.explore.transcript import Span, Transcript

_TICK = 0.1
# Programs work hardest as they start, so they do not all start at once.
_STAGGER = 0.25
_MOST_OPEN_STREAMS = 500


class Runner:
    def __init__(self, search: Search, config: Config, command: Command, tell: Callable[[Job], None]) -> None:
        # The signal that ended the search early.
        self.interruption: int | None = None
        self._search = search
        self._config = config
        self._command = command
        self._tell = tell
        self._is_stopping = False
        self._error: ConfigError | None = None

    def run(self, began: float, budget: float) -> None:
        """`began` is on the monotonic clock. When this returns, no process that it started is left."""
        fill_closed_streams()
        adopt_orphans()
        trio.run(self._main, began, budget)
        if self._error is not None:
            raise self._error

    async def _main(self, began: float, budget: float) -> None:
        search = self._search
        wanted = (signal.SIGTERM, signal.SIGINT, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN))
        with trio.open_signal_receiver(*wanted) as signals:

            async def obey() -> None:
                async for number in signals:
                    self.interruption, self._is_stopping = number, True

            try:
                async with trio.open_nursery() as listening:
                    listening.start_soon(obey)
                    async with trio.open_nursery() as jobs:
                        while not self._is_stopping and (now := time.monotonic() - began) < budget:
                            if job := search.next_job(now):
                                jobs.start_soon(self._do, job)
                            elif not search.running:
                                break
                            await trio.sleep(_STAGGER if job else _TICK)
                        self._is_stopping = True
                    listening.cancel_scope.cancel()
            finally:
                await end_orphans()

    async def _do(self, job: Job) -> None:
        try:
            app = self._command.make_app(self._config)
        except ConfigError as error:
            self._error, self._is_stopping = error, True
            return
        rules = job.experiment.rules(RULE_NAME) if job.clean is None else []
        app.rules.load({RULE_NAME: parse_rules(json.dumps({"rules": rules}).encode(), RULE_NAME)}, time.monotonic())
        run, started = job.run, time.monotonic()
        run.began = started + app.scope.clock_offset
        app.observers.append(run.take)
        async with trio.open_nursery() as nursery:
            await nursery.start(app.run)
            app.share_the_loop()
            hearers = (run.hear, lambda data: run.hear_error(data, time.monotonic() - started), run.hear_background)
            async with trio.open_nursery() as readers:
                pipes = [_pipe_to(readers, hear) for hear in hearers]
                try:
                    await self._attend(job, app, started, *pipes)
                except ConfigError as error:
                    self._error, self._is_stopping = error, True
                finally:
                    for pipe in pipes:
                        os.close(pipe)
                    # An orphan that has not been found yet may hold a pipe open.
                    readers.cancel_scope.relative_deadline = _TICK
            app.stop()
        self._search.finish(job)
        self._tell(job)

    async def _attend(self, job: Job, app: App, started: float, stdout: int, stderr: int, beside: int) -> None:
        run = job.run
        async with self._command.running(app, apart=True, outputs=(stdout, stderr), beside=beside) as (child, helpers):
            while True:
                with trio.move_on_after(_TICK):
                    await child.wait()
                app.dispatch()
                run.now = time.monotonic() - started
                _look(app, run, started)
                if child.status is None:
                    run.background_status = next((helper.status for helper in helpers if helper.status), 0)
                    job.is_cancelled = self._is_stopping
                if child.status is not None or job.is_cancelled or self._search.is_over(job):
                    run.end(child.status)
                    return


def _pipe_to(nursery: trio.Nursery, hear: Callable[[bytes], None]) -> int:
    ours, theirs = os.pipe()

    async def read() -> None:
        async with trio.lowlevel.FdStream(ours) as stream:
            async for data in stream:
                hear(bytes(data))

    nursery.start_soon(read)
    return theirs


def _look(app: App, run: Transcript, started: float) -> None:
    """Events tell of a call only when it has ended."""
    links = [link for link in app.scope.links.values() if link.listener.name != BACKGROUND]
    run.is_blind |= any(link.inspection != "full" and link.upstream.bytes for link in links)
    streams = [(link.id, stream) for link in links for stream in link.streams.values()]
    run.open = [
        Span(
            stream.method,
            conn,
            stream.id,
            started=stream.opened_at - started,
            requests=stream.request.messages,
            answers=stream.response.messages,
            grpc=stream.grpc,
        )
        for conn, stream in streams[:_MOST_OPEN_STREAMS]
    ]
