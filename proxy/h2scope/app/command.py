"""A user's command and its background commands, run against an `App`."""

import contextlib
import secrets
import string
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from h2scope.app.app import App
from h2scope.app.children import Child
from h2scope.config.address import parse_address
from h2scope.config.errors import ConfigError
from h2scope.config.model import Config
from h2scope.transport import reason

BACKGROUND = "background"
# What differs from `h2scope run` alone: many tests may run side by side.
DEFAULTS = {"listen": "127.0.0.1:0", "admin": "off"}
# Descriptors for standard output and standard error; None keeps ours.
_Outputs = tuple[int | None, int | None]


class CannotStart(ConfigError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"cannot run {program!r}: {reason(error)}")
        # As a shell has them.
        self.status = 127 if isinstance(error, FileNotFoundError) else 126


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    # Each is a line for the shell.
    background: tuple[str, ...] = ()

    @property
    def uses_id(self) -> bool:
        return any("{id}" in word or "H2SCOPE_ID" in word for word in self.words)

    def make_app(self, config: Config) -> App:
        """The background commands get a listener of their own, which no rule can touch."""
        if not self.background:
            return App(config)
        if any(listener.name == BACKGROUND for listener in config.listeners):
            raise ConfigError(f"--background needs the listener name {BACKGROUND!r} for itself")
        first = config.listeners[0]
        path = parse_address(first.listen or "").path
        beside = replace(first, name=BACKGROUND, listen=f"unix:{path}.{BACKGROUND}" if path else "127.0.0.1:0")
        return App(replace(config, listeners=[*config.listeners, beside]), spared=BACKGROUND)

    @contextlib.asynccontextmanager
    async def running(
        self, app: App, *, apart: bool, outputs: _Outputs, beside: int
    ) -> AsyncIterator[tuple[Child, list[Child]]]:
        """The command and its background, whose output goes `beside`. On the way out, all that is left is ended."""
        # Letters only, and of one length: it fits any name, and none is a prefix of another.
        word = "".join(secrets.choice(string.ascii_lowercase) for _ in range(10))
        ours, spared = app.ready.listeners[0].listen, app.ready.listeners[-1].listen
        async with contextlib.AsyncExitStack() as stack:

            def start(words: tuple[str, ...], address: str, apart: bool, outputs: _Outputs) -> Child:
                filled = [one.replace("{addr}", address).replace("{id}", word) for one in words]
                marks = {"H2SCOPE_ADDR": address, "H2SCOPE_ID": word}
                try:
                    child = Child(filled, marks, apart=apart, stdout=outputs[0], stderr=outputs[1])
                except OSError as error:
                    raise CannotStart(filled[0], error) from None
                stack.push_async_callback(child.end)
                return child

            helpers = [start(("/bin/sh", "-c", line), spared, True, (beside, beside)) for line in self.background]
            yield start(self.words, ours, apart, outputs), helpers
