"""What a member's own metrics say is wrong with it now."""

from collections.abc import Collection, Iterator

from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.diagnosis.health import ServerHealth
from h2scope.diagnosis.load.slow import SlowCalls
from h2scope.state.units import format_duration
from h2scope.systems.etcd.observations import Roster
from h2scope.systems.etcd.survey import EtcdSurvey

# The default election timeout, and about what many clients allow a write.
_CRIPPLING_SYNC = 1.0

# fmt: off
SLOW_DISK = Kind("etcd-slow-disk", "error",
    "etcd's metrics show that the syncs to disk that finished during a probe were slow. Below 1 s it is a `warning`.",
    "Every write waits for a sync, which should take under 10 ms. Find what else uses or throttles the disk, or move "
    "--data-dir or --wal-dir to a faster one. etcd_disk_wal_fsync_duration_seconds shows whether that helped.",
    count=0, lasts=120)
NEAR_LIMIT = Kind("etcd-near-limit", "warning",
    "etcd's metrics show that it has used four fifths of its space quota, or of the descriptors that clients can have.",
    "Free some of it, or raise the limit.", confidence="certain", count=0)
NEAR_QUOTA = Cause("etcd-near-quota", NEAR_LIMIT,
    "At the quota etcd refuses writes. Compact the history (--auto-compaction-retention does it regularly), then "
    "defragment one member at a time. Raise --quota-backend-bytes if the data is needed.",
    confidence="certain", key="space", count=0)
NEAR_DESCRIPTORS = Cause("etcd-near-descriptor-limit", NEAR_LIMIT,
    "etcd stops accepting clients 150 descriptors below its limit. Look for a client that opens connections and never "
    "closes them (`ss -tn` on that machine), or raise the limit (LimitNOFILE, ulimit -n).",
    confidence="certain", key="descriptors", count=0)
OVERLOADED = Kind("etcd-overloaded", "warning",
    "etcd's metrics show that proposals failed during a probe, or that it has 1,000 or more left to apply.",
    "Writes are late or fail, and with 5,000 entries left to apply etcd answers `too many requests`. Its log names the "
    "slow requests with `took too long`.", confidence="possible", count=0, lasts=120, follows=[SLOW_DISK],
    rivals=[
        rival("etcd-overloaded", "clients write more than it can apply, or their requests are expensive",
            "look for `took too long` in its log"),
        rival("etcd-starved", "it is short of CPU or memory", "check the load and the limits of its machine"),
        rival("short-deadlines", "clients give up on their writes too soon",
            "compare their deadlines with the time that a write takes")])
PEER_TROUBLE = Kind("etcd-peer-trouble", "warning",
    "etcd's metrics show that it has no connection to another member, or a round trip of over 100 ms. The running "
    "proxy reports a missing connection as `info`, since every restart shows one.",
    "`h2scope probe --cluster` checks each member's client and peer URLs.", confidence="possible", count=0, lasts=120,
    rivals=[
        rival("member-stopped", "the other member is stopped or restarting", "check it on its own machine"),
        rival("peer-path-broken", "the network, a firewall or a peer certificate keeps the two apart",
            "probe its peer URL from this member's machine, and read both logs")])
SLOW_PEER = Cause("etcd-slow-peer", PEER_TROUBLE,
    "Every write waits for a round trip to a quorum. If the distance is intended, set --heartbeat-interval to about "
    "one round trip and --election-timeout to ten, on every member.", confidence="possible", key="slow", count=0,
    rivals=[
        rival("etcd-slow-peer", "the network between the two is slow or loses packets",
            "ping one machine from the other"),
        rival("etcd-starved", "one of the two is short of CPU", "check the load and the limits of both machines")])
# fmt: on


class Recovery(Detector):
    """A later probe that finds a working member without these closes them."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        desk.detector(ServerHealth).disproved += [SLOW_DISK, OVERLOADED, PEER_TROUBLE]


class MemberNames(Detector):
    """Tells the search for slow calls which servers are members of one cluster."""

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._slow = desk.detector(SlowCalls)
        self._slow.slow_commits += [SLOW_DISK, OVERLOADED]
        self._slow.slow_disks += [SLOW_DISK]

    @sees(Roster)
    def called(self, roster: Roster) -> None:
        self._slow.members = {own.id: (own.cluster.id, f"etcd member {own.name}") for own in roster.members}


def failed_gauges(etcd: EtcdSurvey) -> dict[str, str]:
    return {gauge.name: f"probe: /metrics: {gauge.detail}" for gauge in etcd.gauges() if not gauge.ok}


def judge_resources(facts: ProbeFacts, etcd: EtcdSurvey) -> Iterator[Verdict]:
    """These are measured, and hold whatever else is wrong."""
    failed, member = failed_gauges(etcd), f"the etcd member behind {facts.target}"
    if etcd.vitals and (sync := etcd.vitals.slowest_sync):
        late = [f"probe: {what} got {call}" for what, call in etcd.late_calls()]
        summary = f"the disk of {member} is slow: a sync takes {format_duration(sync)}"
        severity = "error" if sync >= _CRIPPLING_SYNC or late else "warning"
        yield SLOW_DISK.seen(summary, [failed["disk"], *late], severity=severity)
    if "space" in failed and not etcd.alarms:
        yield NEAR_QUOTA.seen(f"the database of {member} is near its quota", [failed["space"]])
    if "descriptors" in failed:
        yield NEAR_DESCRIPTORS.seen(f"{member} is running out of file descriptors", [failed["descriptors"]])


def judge_strain(facts: ProbeFacts, etcd: EtcdSurvey, gone: Collection[int]) -> Iterator[Verdict]:
    """For a member with no worse trouble, which these would only repeat. `gone` are members known to be missing."""
    failed, member = failed_gauges(etcd), f"the etcd member behind {facts.target}"
    if (vitals := etcd.vitals) is None:
        return
    if "proposals" in failed:
        state = "applies writes far more slowly than they come" if vitals.is_behind else "fails to finish some writes"
        yield OVERLOADED.seen(f"{member} {state}", [failed["proposals"]])
    if apart := [etcd.peers[peer] for peer in vitals.disconnected(etcd.peers) if peer not in gone]:
        summary = f"{member} has no connection to {', '.join(apart)}"
        yield PEER_TROUBLE.seen(summary, [failed["peers"]], severity="info" if facts.by_proxy else None)
    if slow := [name for peer, name in etcd.peers.items() if vitals.is_connected(peer) and vitals.slow_trip(peer)]:
        yield SLOW_PEER.seen(f"{member} is slow to reach {', '.join(slow)}", [failed["peers"]])
