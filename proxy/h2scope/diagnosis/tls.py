"""The causes of a failed TLS handshake. Connections that fail as they open show them, and so does a probe."""

from h2scope.diagnosis.cause import Cause, Kind, rival

# fmt: off
PLAINTEXT_TO_TLS = Kind("plaintext-to-tls", "error",
    "The client spoke plaintext to a TLS port. Many servers then close without a byte, so a probe settles it.",
    "Make the client use TLS: an https:// endpoint and the CA ({client-tls}). If a sidecar was meant to add TLS, "
    "check that it is injected and covers this port.")
PERHAPS_A_TLS_PORT = Cause("perhaps-a-tls-port", PLAINTEXT_TO_TLS,
    "Run `h2scope probe` on the upstream, or read its log: a Go TLS server says `first record does not look like a "
    "TLS handshake`. If it is TLS, give the client an https:// endpoint and the CA.", confidence="possible")
PLAINTEXT_TO_LISTENER = Cause("plaintext-to-listener", PLAINTEXT_TO_TLS,
    "Give the client an https:// endpoint and the CA of --listen-cert, or run h2scope without --listen-cert and "
    "--listen-key.", key="listener")

TLS_TO_PLAINTEXT = Kind("tls-to-plaintext", "error",
    "The client began TLS on a plaintext port.",
    "Give the client an http:// endpoint and no TLS options, or turn TLS on at the server ({server-tls}). Behind a "
    "sidecar that adds TLS, the application must not.")
PERHAPS_A_PLAIN_PORT = Cause("perhaps-a-plaintext-port", TLS_TO_PLAINTEXT,
    "Run `h2scope probe` on the upstream. If it is plaintext, give the client an http:// endpoint and no TLS options, "
    "or turn TLS on at the server.", confidence="possible")
OWN_TLS_TO_PLAINTEXT = Cause("own-tls-to-plaintext", TLS_TO_PLAINTEXT,
    "Turn TLS on at the server ({server-certificate}), or give h2scope --upstream without https://, --cacert and "
    "--cert.")

DOUBLE_TLS = Kind("double-tls", "error",
    "The first decrypted bytes are another TLS hello, as when the application and a sidecar both encrypt.",
    "Encrypt once: turn TLS off in the application, or have the sidecar pass this port through.")
OWN_DOUBLE_TLS = Cause("own-double-tls", DOUBLE_TLS,
    "Add --listen-cert and --listen-key so that h2scope ends the client's TLS, or give --upstream without https:// "
    "and TLS options so that it passes through.", key="proxy")

ALPN_MISMATCH = Kind("alpn-mismatch", "error",
    "The two sides did not agree on `h2` during the handshake. A client that works without ALPN raises no finding.",
    "Make whatever ends TLS select h2 ({select-h2}). Many gRPC clients refuse a connection without it.")
H2_NOT_OFFERED = Cause("h2-not-offered", ALPN_MISMATCH,
    "Make the client, or the proxy that dials for it, offer h2.", key="client")
PRIVATE_ALPN = Cause("private-alpn", ALPN_MISMATCH,
    "This protocol is private to the application, as Vault's request forwarding is. It must reach the right listener "
    "(Vault: cluster_addr, port 8201), with nothing ending its TLS on the way.")

NAME_MISMATCH = Kind("cert-name-mismatch", "error",
    "The name or address that was dialled is not among the certificate's subject alternative names.",
    "Reissue the certificate with the dialled name or address among its subject alternative names, or dial a name "
    "that it has.")
OWN_NAME_MISMATCH = Cause("server-name-mismatch", NAME_MISMATCH,
    "Give --server-name one of the certificate's names, or reissue it with this one among its subject alternative "
    "names.")
LISTENER_NOT_NAMED = Cause("listener-not-in-certificate", NAME_MISMATCH,
    "The client checks the address that it dialled, which is now h2scope's. Dial a name that the certificate has or "
    "override it ({override-name}), or reissue it with this one.")

CERT_EXPIRED = Kind("cert-expired", "error",
    "The certificate has expired, or is not valid yet.",
    "Renew the certificate, and check that the server has loaded the new one. Check both clocks too.")

CERT_UNTRUSTED = Kind("cert-untrusted", "error",
    "The issuer is not trusted, the chain is incomplete, or the usage `serverAuth` is missing. If the client finishes "
    "the handshake and leaves, and the dates and names are right, this is only `info`: a health check looks the same.",
    "Give the client the CA that issued this certificate ({client-ca}), and have the server send its intermediate "
    "certificates too.", refinable=True)
OWN_CERT_UNTRUSTED = Cause("cacert-lacks-issuer", CERT_UNTRUSTED,
    "Give --cacert the CA that issued this certificate, and have the server send its intermediate certificates too.")
WRONG_USAGE = Cause("no-server-usage", CERT_UNTRUSTED,
    "Reissue the certificate with the extended key usage serverAuth.")

CLIENT_CERT_REJECTED = Kind("client-cert-rejected", "error",
    "The server requires a client certificate, and got none or one that it does not accept. Under TLS 1.3 the "
    "handshake seems to succeed, and the first read fails.",
    "Give the client a current certificate with the usage clientAuth ({client-certificate}), from a CA that the "
    "server trusts ({trusted-ca}).")
NO_OWN_CERT = Cause("own-cert-missing", CLIENT_CERT_REJECTED,
    "Give h2scope --cert and --key, from a CA that the server trusts ({lent-ca}). A client's own certificate cannot "
    "pass through a proxy that ends TLS.", key="upstream")
OWN_CERT_REJECTED = Cause("own-cert-rejected", CLIENT_CERT_REJECTED,
    "Give --cert a current certificate with the usage clientAuth, from a CA that the server trusts ({trusted-ca}).",
    key="upstream")
REJECTED_BY_LISTENER = Cause("rejected-by-listener", CLIENT_CERT_REJECTED,
    "Give the client a current certificate from the CA in --listen-cacert ({client-certificate}).", key="listener")

HANDSHAKE_FAILED = Kind("tls-handshake-failed", "error",
    "A handshake failed in any other way. The finding gives the alert.",
    "Compare the TLS versions and cipher suites of the two sides ({tls-versions}), and check that the server has a "
    "certificate for the name asked for. Its log has the reason.", confidence="possible", rivals=[
        rival("tls-handshake-failed", "the two sides share no TLS version or cipher suite",
            "try `openssl s_client` with each version"),
        rival("no-certificate-for-name", "the server has no certificate for the name asked for", "read its log")])
