# An etcd member that has lost its leader.
# A call with the `hasleader` metadata is refused at once, and such a stream ends after three election timeouts. Any
# other call that needs a leader hangs for seven seconds, and any other watch is just silent. Serializable reads and
# Status still answer. The errors are those of etcd 3.5. Which rules fire depends on the client, so all are optional.
rules:
  - name: no-leader-calls
    match: &requires-a-leader
      headers: {hasleader: "*"}
    optional: true
    do: &no-leader
      status: {code: UNAVAILABLE, message: "etcdserver: no leader"}

  - name: no-leader-streams
    match: *requires-a-leader
    at: now
    after: 3s
    optional: true
    do: *no-leader

  - name: no-leader-reads
    match:
      method: /etcdserverpb.KV/Range
      fields: {serializable: false}
    at: request_message
    optional: true
    do:
      - &waits {delay: 7s}
      - status: {code: UNAVAILABLE, message: "etcdserver: request timed out"}

  - name: no-leader-writes
    match:
      method:
        - /etcdserverpb.KV/Put
        - /etcdserverpb.KV/DeleteRange
        - /etcdserverpb.KV/Txn
        - /etcdserverpb.KV/Compact
        - /etcdserverpb.Lease/LeaseGrant
        - /etcdserverpb.Lease/LeaseRevoke
        - /v3lockpb.*
        - /v3electionpb.Election/Campaign
        - /v3electionpb.Election/Proclaim
        - /v3electionpb.Election/Resign
    at: request_message
    optional: true
    do:
      - *waits
      - status: {code: DEADLINE_EXCEEDED, message: context deadline exceeded}

  - name: no-leader-leases
    match:
      method: [/etcdserverpb.Lease/LeaseKeepAlive, /etcdserverpb.Lease/LeaseTimeToLive]
    at: request_message
    optional: true
    do: [*waits, *no-leader]

  - name: no-leader-elections
    match:
      method: [/v3electionpb.Election/Leader, /v3electionpb.Election/Observe]
    at: request_message
    optional: true
    do: {stall: {to: both}}

  - name: no-leader-events
    match:
      method: /etcdserverpb.Watch/Watch
      fields: {created: false, canceled: false}
    at: response_message
    optional: true
    do: stall

  - name: no-leader-status
    match:
      method: /etcdserverpb.Maintenance/Status
    at: response_message
    optional: true
    do:
      set: {leader: 0, errors: "etcdserver: no leader"}

  - name: no-leader-health
    match:
      path: /health
    optional: true
    do:
      http: {status: 503, body: '{"health":"false","reason":"RAFT NO LEADER"}'}
