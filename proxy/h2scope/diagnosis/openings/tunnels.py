"""A client that takes the listener for a forward proxy, and asks it for a tunnel."""

from h2scope.diagnosis.cause import Kind, Verdict
from h2scope.diagnosis.openings.case import Case
from h2scope.state.observations import SeenLink

# fmt: off
NOT_A_FORWARD_PROXY = Kind("not-a-forward-proxy", "error",
    "A client sent CONNECT, as it does when a proxy variable names the listener. h2scope opens no tunnels: it relays "
    "every connection to its one upstream.",
    "Point the client's endpoint itself at h2scope's listener, and take the listener out of grpc_proxy, https_proxy, "
    "http_proxy and any proxy option of the client.")
# fmt: on
# The upstream may itself be a forward proxy. It then opens the tunnel, or fails to with one of the others.
_OF_A_FORWARD_PROXY = (b"2", b"403", b"407", b"429", b"500", b"502", b"503", b"504")


def asked_in_vain(link: SeenLink) -> bool:
    if not link.client.opening.startswith(b"CONNECT "):
        return False
    if link.upstream.speaks == "http1":
        return not link.upstream.opening[9:].startswith(_OF_A_FORWARD_PROXY)
    is_refused_here = link.listener.ends_tls and link.client.tls is None
    return is_refused_here or link.upstream.bytes > 0 or link.closed_by == "upstream"


def explain_connect(case: Case) -> Verdict | None:
    link = case.link
    if not asked_in_vain(link):
        return None
    summary = f"the client asked {link.listener.listen} for a tunnel, but h2scope is not a forward proxy"
    status = link.upstream.opening[9:12]
    outcome = f"the upstream answered {status.decode()}" if status.isdigit() else "no tunnel was opened"
    return NOT_A_FORWARD_PROXY.seen(summary, [f"it began with a CONNECT request, and {outcome}", link.client_line])
