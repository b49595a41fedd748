"""The logins of `h2scope probe`. Each has a name of its own, so that none goes to a server of another kind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from h2scope.config.errors import ConfigError
from h2scope.diagnosis.facts import LoginKind, fits_a_header

BEARER = LoginKind("H2SCOPE_BEARER_TOKEN", "a bearer token, for other gRPC servers")
_LONGEST_FILE = 65_536


@dataclass(frozen=True)
class Logins:
    values: Mapping[LoginKind, str] = field(default_factory=dict, repr=False)
    # An address that a server named gets them only if a certificate vouches for it.
    need_tls: bool = False


def read_logins(kinds: Sequence[LoginKind], environ: Mapping[str, str], path: str | None) -> Logins:
    """The file wins over the variables. No error quotes a value, or a line that may be one."""
    given = {**environ, **(_read_file(path, [kind.variable for kind in kinds]) if path else {})}
    values = {kind: given[kind.variable].strip("\r\n") for kind in kinds if given.get(kind.variable)}
    for kind, value in values.items():
        if kind.is_pair and not (all(value.partition(":")) and value.isprintable()):
            raise ConfigError(f"{kind.variable} must have the form NAME:PASSWORD")
        if not kind.is_pair and not fits_a_header(value):
            raise ConfigError(f"{kind.variable} must be one word of printable ASCII")
    return Logins(values)


def _read_file(path: str, names: list[str]) -> dict[str, str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            text = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        # Not even the path: someone may have put the password in its place.
        raise ConfigError(f"cannot read --login-file: {error.strerror}") from None
    if len(text) > _LONGEST_FILE:
        raise ConfigError("--login-file is too long to hold a login")
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        name, _, value = line.partition("=")
        if name in names and value:
            found[name] = value
        elif line.strip() and not line.startswith("#"):
            raise ConfigError(f"line {number} of --login-file must be NAME=VALUE, with one of {', '.join(names)}")
    if not found:
        raise ConfigError("--login-file holds no login")
    return found
