# Act like a mesh that drops a client's live streams when the client sends GOAWAY.
rules:
  - name: drop-streams-at-goaway
    at: client_goaway
    do:
      rst_stream: {code: STREAM_CLOSED}
