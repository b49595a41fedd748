# A web proxy whose backend is down answers gRPC calls with its 502 page.
# Clients report UNAVAILABLE, with the HTTP status in the message.
rules:
  - name: bad-gateway
    do:
      http:
        status: 502
        headers: {content-type: text/html, server: nginx}
        body: "<html><body><h1>502 Bad Gateway</h1></body></html>"
