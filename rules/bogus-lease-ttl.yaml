# What etcd before 3.4.32 and 3.5.14 can say of a lease while its leader changes: 292 years to live.
rules:
  - name: bogus-lease-ttl
    match:
      method: /etcdserverpb.Lease/LeaseTimeToLive
    at: response_message
    do:
      set: {TTL: 9223372036}
