"""Plays a scene again with the same bytes at the same times, but in other reads, and dispatched later."""

from itertools import groupby, pairwise

from h2scope.connection.core import Connection
from tests.support.playback import Playback, Wire


def findings_of(playback):
    playback.dispatch()
    return playback.events("finding"), playback.findings()


def retell(original, rng):
    again, eagerness = Playback(**original.options), rng.choice([0, 0.02, 0.3])
    again.settle = lambda: rng.random() < eagerness and again.dispatch()
    # Some faults act on reads as they come, so a scene with rules keeps its own.
    has_rules = any(name == "load" for name, _ in original.script)
    for name, arguments in original.script if has_rules else _in_other_reads(original.script, rng):
        match name, *arguments:
            case "connect", listener, listen, upstream, address:
                own = again.scope.listeners.get(listener) or again.scope.add_listener(listener, listen, upstream)
                own.upstream = upstream
                link = again.scope.add_link(own, address, again.now)
                again.wires.append(Wire(again, Connection(again.interpreter, link, again.rules)))
            case "send", conn, side, data:
                again.wires[conn - 1].send(side, data)
            case "tell", conn, what, positional, options:
                again.wires[conn - 1].tell(what, *positional, **options)
            case _:
                getattr(again, name)(*arguments)
    return again


def _in_other_reads(script, rng):
    for sender, steps in groupby(script, key=lambda step: step[0] == "send" and step[1][:2]):
        if not sender:
            yield from steps
            continue
        data = b"".join(arguments[2] for _, arguments in steps)
        cuts = rng.sample(range(len(data)), min(len(data), rng.choice([0, 0, 1, 4, 40])))
        yield from (("send", (*sender, data[start:end])) for start, end in pairwise([0, *sorted(cuts), len(data)]))
