"""The --rules files: loaded at the start, and again whenever their content changes."""

import os

import trio

from h2scope.config.document import read_file
from h2scope.config.errors import ConfigError
from h2scope.config.rules import locate_rules, parse_rules
from h2scope.rules.book import RuleBook, RuleRefused
from h2scope.rules.model import RuleFile


class RuleFiles:
    """It compares content, through any links, so an editor's rename and a ConfigMap's symlink swap look alike."""

    def __init__(self, names: list[str], book: RuleBook, now: float) -> None:
        self._book = book
        self._paths = {name: locate_rules(name) for name in names}
        self._loaded: dict[str, bytes | str] = {}
        files = {}
        for name, path in self._paths.items():
            self._loaded[name] = content = read_file(path)
            files[name] = parse_rules(content, name)
        try:
            book.load(files, now)
        except RuleRefused as refusal:
            raise ConfigError(str(refusal)) from None
        # A pipe, as from the shell's <(...), can only be read once.
        self._paths = {name: path for name, path in self._paths.items() if os.path.isfile(path)}
        self._seen = dict(self._loaded)

    async def changes(self) -> dict[str, RuleFile | ConfigError]:
        """In a thread, since a network file system can hang."""
        return await trio.to_thread.run_sync(self._read_changes, abandon_on_cancel=True) if self._paths else {}

    def apply(self, changes: dict[str, RuleFile | ConfigError], now: float) -> None:
        files = {}
        for name, change in changes.items():
            if isinstance(change, ConfigError):
                self._book.say("rejected", name, [], now, f"{change}; the old rules stay")
            else:
                files[name] = change
        try:
            if files:
                self._book.load(files, now)
        except RuleRefused as refusal:
            self._book.say("rejected", ", ".join(files), [], now, f"{refusal}; the old rules stay")

    def _read_changes(self) -> dict[str, RuleFile | ConfigError]:
        changes: dict[str, RuleFile | ConfigError] = {}
        for name, path in self._paths.items():
            content: bytes | str
            try:
                content = read_file(path)
            except ConfigError as error:
                content = str(error)
            # Only once it is the same twice running: a file that is being written can be empty or cut short.
            settled, self._seen[name] = content == self._seen[name], content
            if settled and content != self._loaded[name]:
                self._loaded[name] = content
                try:
                    changes[name] = parse_rules(content, name) if isinstance(content, bytes) else ConfigError(content)
                except ConfigError as error:
                    changes[name] = error
        return changes
