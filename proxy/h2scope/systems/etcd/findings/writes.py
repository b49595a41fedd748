"""A write that a client sent again because it got no result, although etcd had applied it."""

from collections.abc import Iterator

from h2scope.diagnosis.cause import Kind, Resolved, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.events import Confidence
from h2scope.state.observations import Concluded, Tick
from h2scope.state.recent import Recent
from h2scope.state.units import counted, format_duration
from h2scope.systems.etcd.findings import history
from h2scope.systems.etcd.observations import WriteRecurred, WriteSentAgain

_MOST_HELD = 200
# A revision that was seen longer ago than this says little of the one just before a write.
_FRESH = 5.0

# fmt: off
WRITE_REPEATED = Kind("write-repeated", "warning",
    "A client got no result for a write, sent the same write again, and etcd applied both. A Txn with a guard, and a "
    "write that the client makes again and again anyway, do not count. See [clients.md](clients.md).",
    "The second write can overwrite what another client wrote in between, and watchers see the change twice. After a "
    "failure that leaves the result unknown, a correct client reads the key before it tries again, or writes in a Txn "
    "that compares the key's mod_revision. Turn off the library's own retries for writes.",
    is_clients=True, rivals=[
        rival("write-repeated", "both writes were applied", "the key's version has risen by two"),
        rival("write-retried", "only the second was applied, and other clients made the revisions in between",
            "`etcdctl get --rev` at the revision before the second shows the old value")])
# fmt: on


class RepeatedWrites(Detector):
    """A heartbeat whose very first beat is lost looks the same, so each is held until a third beat would be due."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._held: dict[int, WriteSentAgain] = {}
        self._told: Recent[Resolved] = Recent(_MOST_HELD)

    @sees(WriteSentAgain)
    def hold(self, seen: WriteSentAgain) -> None:
        if len(self._held) < _MOST_HELD:
            self._held.setdefault(seen.first.digest, seen)

    @sees(WriteRecurred)
    def excuse(self, seen: WriteRecurred) -> Iterator[Resolved]:
        if not self._held.pop(seen.digest, None) and (withdrawal := self._told.get(seen.digest)):
            found = self.findings.find(WRITE_REPEATED, withdrawal.listener)
            if found and found.count == 1:
                yield withdrawal

    @sees(Tick, Concluded)
    def tell(self, moment: Tick | Concluded) -> Iterator[Verdict]:
        for digest, seen in list(self._held.items()):
            beat = seen.second.sent_at - seen.first.sent_at
            if isinstance(moment, Concluded) or moment.at - seen.at > 0.5 + 1.5 * beat:
                del self._held[digest]
                if verdict := self._judge(seen):
                    reason = "the client has since made the same write with no failure before it, as a heartbeat does"
                    self._told.set(digest, Resolved(WRITE_REPEATED, verdict.listener, verdict.key, reason))
                    yield verdict

    def _judge(self, seen: WriteSentAgain) -> Verdict | None:
        first, second, name = seen.first, seen.second, seen.method.rpartition("/")[2]
        if (proof := self._proof_of_first(seen)) is None:
            return None
        confidence, line = proof
        assert first.ending is not None
        is_same_link = first.place.conn == second.place.conn
        where = "on the same connection" if is_same_link else f"on connection {second.place.conn}"
        applied = f"it was applied at revision {second.revision}" if second.revision else "the upstream answered it"
        evidence = [
            f"the first, stream {first.place.stream} of connection {first.place.conn}, {first.ending.words('fate')}",
            line,
            f"the same request came {format_duration(second.sent_at - first.ending.at)} later {where}, and {applied}",
            *["only the size and the first 16 kB of the two requests were compared"] * (not first.is_whole),
            f"the client is {seen.caller}",
        ]
        if confidence == "certain" and not (first.is_whole and second.revision):
            confidence = "likely"
        outcome = "both may have been applied" if confidence == "possible" else "both were applied"
        if first.revision and second.revision:
            outcome += f", at revisions {first.revision} and {second.revision}"
        summary = f"a client sent a {name} again after its answer was lost, and {outcome}"
        return WRITE_REPEATED.seen(
            summary, evidence, confidence, key=f"{seen.caller} {name}",
            severity="info" if confidence == "possible" else None, **seen.place._asdict(),
        )  # fmt: skip

    def _proof_of_first(self, seen: WriteSentAgain) -> tuple[Confidence, str] | None:
        """None if the revisions show that it was not applied."""
        first, second = seen.first, seen.second
        if first.revision:
            return "certain", f"etcd's answer to it reached h2scope, and gave revision {first.revision}"
        span = range(first.before + 1, second.revision)
        is_known = bool(first.before and second.revision)
        others = sum(1 for _ in self.desk.detector(history.Revisions).between(seen.cluster, span)) if is_known else 0
        unexplained = span.stop - span.start - others
        # A deletion that found its key was the first to run, unless the key was made again.
        if (is_known and unexplained <= 0) or seen.method.endswith("DeleteRange"):
            return None
        if first.was_answered:
            return "likely", "the upstream had begun its answer, which etcd does only once it has a result"
        if not is_known:
            return "possible", "no revision from before it was seen, so nothing shows whether it was applied"
        line = (
            f"etcd was at revision {first.before} before it, and no write that was answered here accounts for "
            f"{counted(unexplained, 'revision')} since"
        )
        return "likely" if unexplained == 1 and first.sent_at - first.before_at < _FRESH else "possible", line
