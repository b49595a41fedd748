# An etcd member that is blocked: PINGs, Status and /health answer, but reads and writes never do.
# This is the hardest case to notice. A real one fails one of those two checks, depending on where it is blocked.
rules:
  - name: hung-member
    match:
      method:
        - /etcdserverpb.KV/*
        - /etcdserverpb.Lease/LeaseGrant
        - /etcdserverpb.Lease/LeaseRevoke
    do:
      stall: {to: both}
