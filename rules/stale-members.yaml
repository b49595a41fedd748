# An etcd cluster that has lost its quorum, on gRPC and on the v2 API.
# On gRPC it is the scenario no-leader. On the v2 API, writes and quorum reads fail after seven seconds, and plain reads
# still answer. Which rules fire depends on the client, so all are optional.
rules:
  - name: no-leader
    match: &requires-a-leader
      headers: {hasleader: "*"}
    optional: true
    do: &no-leader
      status: {code: UNAVAILABLE, message: "etcdserver: no leader"}

  - name: no-quorum-streams
    match: *requires-a-leader
    at: now
    after: 3s
    optional: true
    do: *no-leader

  - name: no-quorum-reads
    match:
      method: /etcdserverpb.KV/Range
      fields: {serializable: false}
    at: request_message
    optional: true
    do:
      - &waits {delay: 7s}
      - status: {code: UNAVAILABLE, message: "etcdserver: request timed out"}

  - name: no-quorum-writes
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

  - name: no-quorum-leases
    match:
      method: [/etcdserverpb.Lease/LeaseKeepAlive, /etcdserverpb.Lease/LeaseTimeToLive]
    at: request_message
    optional: true
    do: [*waits, *no-leader]

  - name: no-quorum-elections
    match:
      method: [/v3electionpb.Election/Leader, /v3electionpb.Election/Observe]
    at: request_message
    optional: true
    do: {stall: {to: both}}

  - name: no-quorum-events
    match:
      method: /etcdserverpb.Watch/Watch
      fields: {created: false, canceled: false}
    at: response_message
    optional: true
    do: stall

  - name: status-names-no-leader
    match:
      method: /etcdserverpb.Maintenance/Status
    at: response_message
    optional: true
    do:
      set: {leader: 0, errors: "etcdserver: no leader"}

  - name: no-quorum-health
    match:
      path: /health
    optional: true
    do:
      http: {status: 503, body: '{"health":"false","reason":"RAFT NO LEADER"}'}

  - name: v2-raft-internal-error
    match:
      path: /v2/keys*
      # PUT, POST and DELETE.
      headers: {":method": "[PD]*"}
    optional: true
    do: &raft-internal-error
      - *waits
      - http:
          status: 500
          headers: {content-type: application/json}
          body: '{"errorCode":300,"message":"Raft Internal Error","cause":"etcdserver: request timed out","index":0}'

  - name: v2-quorum-reads
    match:
      path: /v2/keys*
      headers: {":path": "*[?&]quorum=true*"}
    optional: true
    do: *raft-internal-error
