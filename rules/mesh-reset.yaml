# An etcd3 (Node) leader loses its election and reports "Received RST_STREAM with code 5".
# Behind a defective mesh this is a race. Here it happens every time, one TTL after the election.
rules:
  - name: lose-renewals
    match:
      method: /etcdserverpb.Lease/LeaseKeepAlive
    at: request_message
    # The first renewal on each stream passes, so that etcd can tell the client that its lease is gone.
    per: stream
    skip: 1
    do: drop

  # The next reads are the observer's, when the leader's key is deleted. Three failures in a row end its retries.
  - name: reset-three-ranges
    match:
      method: /etcdserverpb.KV/Range
    after: {rule: lose-renewals}
    times: 3
    do:
      rst_stream: {code: STREAM_CLOSED}

  # If the client opens a new keep-alive stream between those tries, it counts a success and tries a fourth time.
  # Otherwise it makes no call for five seconds, and this rule ends unused.
  - name: reset-a-fourth-range
    match:
      method: /etcdserverpb.KV/Range
    after: {rule: reset-three-ranges}
    for: 5s
    times: 1
    optional: true
    do:
      rst_stream: {code: STREAM_CLOSED}
