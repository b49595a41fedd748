# What etcd from 3.4.32 and 3.5.14 answers in place of the bogus TTL. Every other call fails, so a retry succeeds.
rules:
  - name: lease-leader-changed
    match:
      method: /etcdserverpb.Lease/LeaseTimeToLive
    every: 2
    do:
      status: {code: UNAVAILABLE, message: "etcdserver: leader changed"}
