# A watch is reset, and reset again just after it has resumed, before the events that it missed have come.
# Something must be writing to the watched keys. A careful client resumes both times after the last event that it got.
# One that takes its place from the revision in `created` loses the events in between.
rules:
  - name: reset-after-resume
    match:
      method: /etcdserverpb.Watch/Watch
      fields: {created: false}
    at: response_message
    # The first event arrives, so that the client has a revision to resume from.
    skip: 1
    times: 2
    do: rst_stream
