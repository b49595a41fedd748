"""Child processes that always get cleaned up: servers, and clients that print JSON Lines."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Self

from tests.support import programs
from tests.support.waiting import wait_until

Event = dict[str, Any]


class Process:
    """A program with a scratch directory. Its output goes to `log()`, or to the descriptor `output`."""

    def __init__(
        self,
        command: Sequence[object] = (),
        *,
        env: dict[str, str] | None = None,
        cwd: Path | None = None,
        output: int | None = None,
    ) -> None:
        self.command = list(command)
        self.env, self.cwd, self.output = env, cwd, output
        self._scratch = tempfile.TemporaryDirectory(prefix="h2scope-peer-", ignore_cleanup_errors=True)
        self.directory = Path(self._scratch.name)
        self.popen: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def is_ready(self) -> bool:
        return True

    def start(self, wait: bool = True) -> Self:
        with open(self.directory / "output.log", "ab") as log:
            output = log.fileno() if self.output is None else self.output
            self.popen = subprocess.Popen(
                [str(part) for part in self.command],
                stdin=subprocess.DEVNULL,
                stdout=self._stdout(output),
                stderr=output,
                env=programs.environment(self.env),
                cwd=self.cwd or self.directory,
                process_group=0,  # so that a server's workers go with it
            )
        self._started()
        if wait:
            self.wait_ready()
        return self

    def _stdout(self, output: int) -> int:
        return output

    def _started(self) -> None:
        pass

    def wait_ready(self, timeout: float = 60) -> None:
        def ready() -> bool:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self.is_ready():
                    return True
            assert self.running, f"{self.command[0]} exited with {self.popen.returncode}:\n{self.log()[-3000:]}"
            return False

        wait_until(ready, timeout, lambda: f"{self.command[0]} to start:\n{self.log()[-3000:]}")

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def running(self) -> bool:
        return self.popen is not None and self.popen.poll() is None

    def log(self) -> str:
        return (self.directory / "output.log").read_text(errors="replace")

    def signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def pause(self) -> None:
        """Returns once every thread has stopped. On a busy machine, some would go on serving for a while."""
        self.signal(signal.SIGSTOP)
        if self.running:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.signal(signal.SIGCONT)

    def wait(self, timeout: float = 60) -> int:
        return self.popen.wait(timeout)

    def stop(self, timeout: float = 30) -> int:
        """SIGTERM, then the exit status. A program that ignores it is an error."""
        self.signal(signal.SIGTERM)
        self.resume()
        return self.wait(timeout)

    def kill(self) -> None:
        if self.running:
            os.killpg(self.pid, signal.SIGKILL)
            self.wait()

    def restart(self, wait: bool = True) -> Self:
        """Kill it if it still runs, and start it again with the same ports and files."""
        self.kill()
        return self.start(wait)

    def close(self) -> None:
        self.kill()
        self._scratch.cleanup()


class EventProcess(Process):
    """A program whose standard output is JSON Lines with an `event` field. `log()` is its standard error."""

    def _stdout(self, output: int) -> int:
        return subprocess.PIPE

    def _started(self) -> None:
        self.lines: list[str] = []
        self._events: list[Event] = []
        self._parsing = threading.Lock()
        self._reader = threading.Thread(target=self._read, args=(self.popen.stdout, self.lines), daemon=True)
        self._reader.start()

    @staticmethod
    def _read(pipe: IO[bytes], lines: list[str]) -> None:
        with pipe:
            for line in pipe:
                if line.endswith(b"\n"):  # a kill can cut the last one short
                    lines.append(line.decode())

    def wait(self, timeout: float = 60) -> int:
        status = super().wait(timeout)
        self._reader.join(timeout)
        return status

    def events(self, event: str | None = None, /, **fields: object) -> list[Event]:
        """Those so far that have these fields. A trailing underscore is dropped: `from_="client"`."""
        with self._parsing:
            self._events.extend(json.loads(line) for line in self.lines[len(self._events) :])
        wanted = {name.removesuffix("_"): value for name, value in fields.items()}
        if event:
            wanted["event"] = event
        return [e for e in self._events if all(e.get(name) == value for name, value in wanted.items())]

    def wait_for(self, event: str, /, timeout: float = 30, **fields: object) -> Event:
        """The first such event, past or future."""

        def context() -> str:
            return f"{event} {fields}. Last output:\n{''.join(self.lines[-20:])}{self.log()[-3000:]}"

        def found() -> list[Event]:
            ended = not self._reader.is_alive()
            matches = self.events(event, **fields)
            assert matches or not ended, f"the program ended without {context()}"
            return matches

        return wait_until(found, timeout, context)[0]
