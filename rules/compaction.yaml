# etcd cancels a watch because the events that it needs have been compacted.
# That takes the place of the next event, so something must write to a watched key. A careful client reads the keys
# again and watches from that revision, or reports the error. The stream and its other watches go on.
rules:
  - name: compaction
    match:
      method: /etcdserverpb.Watch/Watch
      fields: {created: false}
    at: response_message
    times: 1
    do: compact
