"""`make explore-clients`: the tables of docs/explore.md. Arguments choose the rows whose names contain them."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.explore.subjects import WRITER, etcdctl, explore, npm_worker, planted, pypi_watcher, reproduce
from tests.support.etcd import Etcd

REPEATS = 10
SECONDS_ALLOWED = 180
# These have no finding. The first two show in the status of `h2scope run`, and the last only to `explore`.
BY_STATUS = {"hang": 124, "exit-status": 1, "stream-abandoned": None}
# By bug: the part of the client that has it, and what must be found.
PLANTED = {
    "resumes-from-now": ("watch", "watch-gap"),
    "trusts-created": ("watch", "watch-gap"),
    "stops-at-clean-end": ("watch", "watch-abandoned"),
    "no-back-off": ("watch", "retry-storm"),
    "stops-renewing": ("lease", "stream-abandoned"),
    "renews-too-late": ("lease", "lease-lost"),
    "retries-blindly": ("write", "write-repeated"),
    "drops-the-error": ("write", "hang"),
    "assumes-success": ("write", "exit-status"),
    "fails-loudly": ("watch,lease,write", None),
}
SECONDS = {"watch": 5, "lease": 8}


def rows():
    """A name, a command, the kinds that must be found, and whether there may be more."""
    yield "published: npm etcd3", npm_worker, {"watch-gap", "write-repeated"}, True
    yield "published: PyPI aetcd", lambda: pypi_watcher("aetcd"), {"watch-abandoned"}, True
    yield "published: PyPI etcd3", lambda: pypi_watcher("etcd3"), {"watch-abandoned", "retry-storm"}, True
    yield "published: etcdctl watch", lambda: etcdctl("watch", "--prefix", "/{id}/w/"), set(), True
    yield "published: etcdctl lock", lambda: etcdctl("lock", "/{id}/lock"), set(), True
    yield "planted: careful", lambda: planted("--seconds", 8), set(), False
    for bug, (parts, kind) in PLANTED.items():
        command = partial(planted, "--parts", parts, "--seconds", SECONDS.get(parts, 3), "--bug", bug)
        yield f"planted: {bug}", command, {kind} - {None}, False


def count_reproductions(bug):
    kind = bug["kind"]
    if BY_STATUS.get(kind, 0) is None:
        return None
    # Runs side by side would slow a storm down.
    with ThreadPoolExecutor(1 if kind == "retry-storm" else 5) as pool:
        outcomes = pool.map(reproduce, [bug] * REPEATS)
    return sum(status == BY_STATUS[kind] if kind in BY_STATUS else kind in found for status, found in outcomes)


def measure(name, command, wanted, may_have_more):
    with Etcd() as etcd, tempfile.TemporaryDirectory() as out:
        status, result = explore(etcd.address, out, command(), *WRITER)
        counts = [count_reproductions(bug) for bug in result["bugs"]]
    found = {bug["kind"] for bug in result["bugs"]}
    is_right = status == bool(found) and (wanted <= found if may_have_more else wanted == found)
    is_right &= result["duration_s"] < SECONDS_ALLOWED and all(
        count in (None, REPEATS - 1, REPEATS) for count in counts
    )
    tried = f"{len(result['tried'])} of {len(result['tried']) + len(result['untried'])} faults"
    print(f"{name}: {tried}, {result['runs']} runs, {result['duration_s']:.0f} s{'' if is_right else '  WRONG'}")
    for bug, count in zip(result["bugs"], counts, strict=True):
        again = "" if count is None else f", and {count} of {REPEATS} from its rule file"
        print(f"  {bug['kind']}: {bug['fault']} ({bug['shown']} of {bug['runs']} while exploring{again})")
    for line in [*(f"unconfirmed: {bug['kind']}" for bug in result["unconfirmed"]), *filter(None, [result["error"]])]:
        print(f"  {line}")
    sys.stdout.flush()
    return is_right


if __name__ == "__main__":
    chosen = [row for row in rows() if any(word in row[0] for word in sys.argv[1:] or [""])]
    outcomes = [measure(*row) for row in chosen]
    sys.exit(not (outcomes and all(outcomes)))
