"""The candidates that are left when an opening fails without a word."""

from h2scope.diagnosis.cause import rival

_PROBE = "`h2scope probe` on the upstream tells"
_CERTIFICATE = "`h2scope probe`, with the client's CA, shows the certificate and checks it"

TLS_PORT = rival("plaintext-to-tls", "it is a TLS port", _PROBE)
PLAIN_PORT = rival("tls-to-plaintext", "it is a plaintext port", _PROBE)
WRONG_PORT = rival("not-grpc", "it is the wrong port, or HTTP/2 is not enabled there", _PROBE)
PROXY_HEADER = rival("proxy-header-missing", "it requires a PROXY protocol header", _PROBE)
BAD_OPENING = rival("protocol-violation", "it dislikes the client's SETTINGS or first request", "read its log")
RESTARTING = rival("restart-or-reload", "it is restarting or shutting down", "look at its uptime")
DEAD_BACKEND = rival(
    "backend-down", "it is a TCP proxy or sidecar whose own backend is down", "probe the server's own port"
)
TOO_MANY = rival("connection-limit", "it is at a limit on connections", "close some connections, and dial again")
UNKNOWN_CA = rival("cert-untrusted", "the client does not trust the certificate's issuer", _CERTIFICATE)
WRONG_NAME = rival("cert-name-mismatch", "the name that was dialled is not in the certificate", _CERTIFICATE)
EXPIRED = rival("cert-expired", "the certificate has expired", _CERTIFICATE)
HEALTH_CHECK = rival("health-check", "it is a health check that only shakes hands", "look up the client's address")
CLIENT_CERTIFICATE = rival(
    "client-cert-rejected",
    "it requires a client certificate, or another one",
    "`h2scope probe`, with the client's --cert and --key, tells",
)
UNSERVED_TYPE = rival("rpc-type-not-served", "it does not serve this type of RPC", "read its log")
