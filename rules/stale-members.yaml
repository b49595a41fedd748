# An etcd cluster that has lost its quorum, as clients that require a leader see it, on gRPC and on the v2 API.
rules:
  - name: no-leader
    match:
      method:
        - /etcdserverpb.KV/*
        - /etcdserverpb.Lease/*
        - /etcdserverpb.Watch/*
    do:
      status: {code: UNAVAILABLE, message: "etcdserver: no leader"}

  - name: status-names-no-leader
    match:
      method: /etcdserverpb.Maintenance/Status
    at: response_message
    do:
      set: {leader: 0, errors: "etcdserver: no leader"}

  - name: v2-raft-internal-error
    match:
      path: /v2/keys*
    do:
      http:
        status: 500
        headers: {content-type: application/json}
        body: '{"errorCode":300,"message":"Raft Internal Error","cause":"etcdserver: request timed out","index":0}'
