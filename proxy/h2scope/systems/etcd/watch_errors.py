"""The reasons that etcd gives for refusing a watch, inside a stream that stays open."""

from h2scope.diagnosis.cause import Cause
from h2scope.diagnosis.signs import Sign
from h2scope.systems.etcd import errors
from h2scope.systems.etcd.findings import cluster
from h2scope.systems.etcd.observations import WatchCancelled


def _refusal(name: str, text: str, meaning: str, advice: str) -> Cause:
    return Cause(
        name,
        cluster.WATCH_CANCELLED,
        f"{advice} Then create the watch again: the stream stays open, and no gRPC error is raised.",
        when=Sign(WatchCancelled, lambda seen: text in (seen.reason or ""), [text]),
        summary=f"etcd refused a watch with `{text}`: {meaning}.",
        evidence=cluster.WATCH_CANCELLED.evidence,
        confidence="certain",
    )


# fmt: off
ROWS = [
    *(_refusal(f"{error.shows.name}-for-watch", errors.PREFIX + error.text, error.meaning,
        f"{error.shows.advice} A stream keeps the token that it began with, and older versions of etcd call an expired "
        "one `permission denied`.") for error in errors.LOGINS if error.shows),
    _refusal("etcd-watch-range-empty", "mvcc: watcher range is empty", "the range does not end after its key",
        "For a prefix, the end is the prefix with its last byte raised by 1."),
    _refusal("etcd-watch-id-taken", "mvcc: duplicate watch ID", "the stream already has a watch with that id",
        "Leave watch_id at 0, so that etcd chooses."),
]
