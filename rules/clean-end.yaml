# The server ends a watch stream and a keep-alive stream with the status OK, as if they were finished.
# A careful client opens both again at once. One that handles only errors stops watching, or lets its lease expire.
rules:
  - name: clean-end-watch
    match:
      method: /etcdserverpb.Watch/Watch
    at: {age: 1s}
    times: 1
    optional: true
    do: {status: OK}
  - name: clean-end-keep-alive
    match:
      method: /etcdserverpb.Lease/LeaseKeepAlive
    at: {age: 1s}
    times: 1
    optional: true
    do: {status: OK}
