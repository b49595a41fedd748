"""Waiting for a condition instead of for a time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None],
    timeout: float = 30,
    what: str | Callable[[], str] = "",
    *,
    ignoring: tuple[type[BaseException], ...] = (),
    interval: float = 0.02,
) -> T:
    """Return the condition's first true value. `what` describes it, and is evaluated only on failure."""
    deadline = time.monotonic() + timeout
    while True:
        error = None
        try:
            if value := condition():
                return value
        except ignoring as caught:
            error = caught
        if time.monotonic() > deadline:
            described = what() if callable(what) else what or condition.__qualname__
            raise AssertionError(f"waited {timeout:g} s for {described}") from error
        time.sleep(interval)


@contextlib.contextmanager
def repeating(action: Callable[[], object], pause: float = 0.0, threads: int = 1) -> Iterator[list[object]]:
    """Traffic that goes on in the background for the length of the block. Gives the results so far."""
    done, results = threading.Event(), []

    def repeat() -> None:
        while not done.wait(pause):
            results.append(action())

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield results
        finally:
            done.set()
    for one in running:
        one.result()
