"""What every scripted scene must log and deliver, as recorded in tests/expected/. `make expected` records it anew."""

import hashlib
import json
import os
from functools import cache
from itertools import zip_longest

from h2scope import events
from tests.support.programs import ROOT

RECORDING = bool(os.environ.get("RECORD_EXPECTED"))
# Of a test that logs more, the first findings are kept whole, and everything as a digest.
_MOST_LINES, _FINDINGS_KEPT = 40, 8


def check(test, playbacks):
    path = ROOT / "tests/expected" / test.path.relative_to(ROOT / "tests").with_suffix(".jsonl")
    name = test.name if len(test.name) < 100 else f"{test.name[:80]}... {_digest(test.name.encode())}"
    found = [line for playback in playbacks for line in _lines(playback)]
    if len(found) > _MOST_LINES:
        findings = [line for line in found if line.get("event") == "finding"]
        found = [*findings[:_FINDINGS_KEPT], {"lines": len(found), "digest": _digest(json.dumps(found).encode())}]
    if not RECORDING:
        for line, wanted in zip_longest(found, _load(path).get(name, [])):
            assert line == wanted, f"got      {line}\nexpected {wanted}\nIf that is meant, run `make expected`."
    elif found:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in [{"test": name}, *found])


def plain(log):
    """The events as JSON values. A finding's id is opaque, so each is numbered in the order of its appearance."""
    numbers = {}
    lines = [json.loads(events.encode(event)) for event in log]
    for line in lines:
        del line["v"], line["proxy"]
        for name in ("id", "caused_by") if line["event"] == "finding" else ():
            line[name] = line[name] and numbers.setdefault(line[name], len(numbers) + 1)
    return lines


def _lines(playback):
    delivered = [bytes(data) for wire in playback.wires for data in wire.received.values()]
    counts = [f"{finding.kind} {finding.state} {finding.count}" for finding in playback.findings()]
    return [*plain(playback.log), {"at_the_end": counts, "delivered": _digest(b"|".join(delivered))}]


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


@cache
def _load(path):
    tests = {}
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        if "test" in line:
            lines = tests[line["test"]] = []
        else:
            lines.append(line)
    return tests
