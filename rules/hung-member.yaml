# An etcd member that is blocked: PINGs, Status and /health answer, but reads and writes never do.
rules:
  - name: hung-member
    match:
      method:
        - /etcdserverpb.KV/*
        - /etcdserverpb.Lease/LeaseGrant
        - /etcdserverpb.Lease/LeaseRevoke
    do:
      stall: {to: both}
