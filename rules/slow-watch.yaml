# etcd's watch events arrive two seconds late, in order, while every other call is quick.
# Large reads that share the connection can starve a watch like this. The `created` answer is not delayed.
rules:
  - name: slow-watch
    match:
      method: /etcdserverpb.Watch/Watch
      fields: {created: false}
    at: response_message
    do:
      delay: {duration: 2s}
