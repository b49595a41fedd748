"""All that is known of etcd: its gRPC API, the JSON gateway and the v2 API.

`dialect` ties the readers together. They keep `state`, and tell `findings` of it through `observations`.
"""

from h2scope.catalogue import System
from h2scope.diagnosis.health import NO_LEADER
from h2scope.diagnosis.rows import rows_in
from h2scope.systems.etcd import errors, faults, http_errors, limits, survey, watch_errors  # noqa: F401  (adds a fault)
from h2scope.systems.etcd.dialect import EtcdDialect
from h2scope.systems.etcd.findings import (
    advertised,
    alarms,
    cluster,
    elections,
    history,
    incidents,
    joining,
    judge,
    leadership,
    lease_ttl,
    leases,
    locks,
    membership,
    quorum,
    seating,
    vitals,
    watch_gaps,
    watchers,
    writes,
)
from h2scope.systems.etcd.roles import ROLES
from h2scope.systems.etcd.survey import EtcdSurvey

# fmt: off
PRODUCT = System("etcd", rank=1, dialect=EtcdDialect, survey=EtcdSurvey, ports=[2379, 2380, 4001],
    error_prefixes=(errors.PREFIX,), roles=ROLES,
    rows=rows_in(errors, http_errors, limits, watch_errors,
        quorum, membership, cluster, elections, judge, alarms, leadership, leases, lease_ttl, joining, advertised,
        vitals, survey, seating, incidents, locks, history, watch_gaps, watchers, writes),
    hints={
        "avoid-goaway": "With npm's etcd3, keep one watcher open in the election's namespace so that it sends no "
            "GOAWAY, or set `faultHandling` to retry with no circuit breaker.",
        "client-ca": "etcdctl: --cacert",
        "client-certificate": "etcdctl: --cert, --key",
        "client-tls": "etcdctl: --cacert, and --cert and --key if the server wants them",
        "grpc-port": "etcd serves gRPC on 2379",
        "heartbeat": "etcd: watch progress notifications",
        "keeps-streams": "etcd",
        "lent-ca": "etcd: --trusted-ca-file",
        "lent-identity": "Behind a proxy that ends TLS, etcd takes the proxy's certificate for the user.",
        "listen-address": "etcd: --listen-client-urls",
        "looks-frozen": "An etcd member that restarted without a quorum looks the same until it finds a leader.",
        "max-request": "etcd: --max-request-bytes",
        "max-streams": "etcd: --max-concurrent-streams",
        "never-idle-pings": "etcd never allows them, whatever the interval.",
        "no-proxy-header": "etcd cannot read it.",
        "page-size": "etcd: a limit on the Range",
        "ping-floor": "etcd: --grpc-keepalive-min-time, 5s",
        "separate-port": "On etcd's TLS port, also set --listen-client-http-urls (3.4.25, 3.5.8).",
        "server-certificate": "etcd: --cert-file, --key-file",
        "server-tls": "etcd: https:// in --listen-client-urls, --cert-file, --key-file",
        "slow-commit": "`h2scope probe --cluster` times each etcd member's disk and peers",
        "slow-log": "etcd: `took too long`",
        "tls-versions": "etcd: --tls-min-version, --cipher-suites",
        "token-ttl": "etcd: --auth-token-ttl",
        "trusted-ca": "etcd: --trusted-ca-file",
    },
    prints={
        "etcdserver: no leader | etcdserver: request timed out | Raft Internal Error": [NO_LEADER,
        quorum.STALE_MEMBERS],
        "etcdserver: requested lease not found": leases.LEASE_LOST,
        "mvcc: required revision has been compacted": cluster.WATCH_CANCELLED,
        "TTL: 9223372036": lease_ttl.TTL_INVALID,
    })
