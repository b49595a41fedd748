# etcd applies a write, and the answer is lost.
# The client cannot know whether the write happened. A careful one reads before it tries again, or sends a Txn that
# can succeed only once. One that simply retries applies the write twice.
rules:
  - name: lost-answer
    match:
      method: [/etcdserverpb.KV/Put, /etcdserverpb.KV/Txn, /etcdserverpb.KV/DeleteRange]
    at: response
    times: 1
    do: rst_stream
