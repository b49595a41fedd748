"""Which h2scope this is."""

from h2scope.wire import text

VERSION = "0.1.0"
# The hot modules are compiled all together or not at all. Uncompiled, a call costs about four times the CPU.
COMPILED = not text.__file__.endswith(".py")


def describe_build(version: str, compiled: bool | None) -> str:
    return f"h2scope {version}" + {True: " (compiled)", False: " (uncompiled)", None: ""}[compiled]
