# A cure: keep a client's GOAWAY from a next hop that would drop the client's live streams.
rules:
  - name: shield-client-goaway
    at: client_goaway
    do: drop
