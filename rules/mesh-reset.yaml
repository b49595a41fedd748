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
