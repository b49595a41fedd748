# An etcd member that has lost its leader, as a client that requires one sees it.
# With the `hasleader` metadata, etcd refuses new calls at once and ends open streams after three election timeouts.
rules:
  - name: no-leader-calls
    match: &needs-a-leader
      method: [/etcdserverpb.KV/*, /etcdserverpb.Lease/*, /etcdserverpb.Watch/*, /v3lockpb.*, /v3electionpb.*]
    do: &no-leader
      status: {code: UNAVAILABLE, message: "etcdserver: no leader"}
  - name: no-leader-streams
    match: *needs-a-leader
    at: now
    after: 3s
    optional: true
    do: *no-leader
