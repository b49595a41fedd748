"""A probe's facts as people read them: the steps, what the port is, and how to connect to it."""

from collections.abc import Iterator

from h2scope.diagnosis.facts import Handshake, Http2, ListedMember, ProbeFacts
from h2scope.events import ProbeStep
from h2scope.state.units import format_duration
from h2scope.wire import codes

REPLIES = {
    "h2": "answered in HTTP/2",
    "http1": "answered in HTTP/1",
    "tls": "answered in TLS",
    "opaque": "answered in an unknown protocol",
    "closed": "closed without a byte",
    "silent": "stayed silent",
}
_SETTING_NAMES = {
    codes.MAX_CONCURRENT_STREAMS: "streams",
    codes.INITIAL_WINDOW_SIZE: "window",
    codes.MAX_FRAME_SIZE: "frame",
    codes.MAX_HEADER_LIST_SIZE: "header list",
}

_Step = tuple[str, bool, str]


def checklist(facts: ProbeFacts) -> list[ProbeStep]:
    return [ProbeStep(step=step, ok=ok, detail=detail) for step, ok, detail in _steps(facts)]


def identity(facts: ProbeFacts) -> str | None:
    """What the port is, if that could be told."""
    proxy = facts.product or None
    if facts.survey and facts.survey.identity:
        served = facts.survey.identity
    elif facts.grpc and facts.grpc.outcome == "status" and not (proxy and facts.grpc.is_unserved):
        served = "a gRPC server"
    elif proxy or not facts.answers:
        return proxy
    else:
        return "an HTTP/2 server" if facts.http2 and facts.http2.reply == "h2" else "an HTTP/1 server"
    return f"{served}, behind {proxy}" if proxy else served


def how_to_connect(facts: ProbeFacts) -> str | None:
    if facts.survey and facts.survey.how_to_connect:
        return facts.survey.how_to_connect
    if facts.handshake is not None and facts.speaks_tls and not facts.handshake.also_plaintext:
        tls_facts = facts.handshake.tls
        needs = ["TLS"]
        if certificate := tls_facts.certificate:
            needs.append(f"trusting the CA {certificate.issuer}")
            needs += [f"expecting one of the names {', '.join(certificate.names)}"] if certificate.names else []
        if facts.handshake.demands_certificate or (tls_facts.alert and certificate):
            needs.append("with a client certificate")
        elif facts.own_certificate and facts.answers:
            needs.append(f"the client certificate {facts.own_certificate.subject} works")
        return f"https://{facts.target}: {'; '.join(needs)}"
    if not facts.answers:
        return None
    spoken = "HTTP/2 (h2c)" if facts.http2 and facts.http2.reply == "h2" else "HTTP/1"
    header = ", after a PROXY header" if facts.needs_proxy_header else ""
    scheme = "" if facts.target.startswith("unix:") else "http://"
    return f"{scheme}{facts.target}: plaintext {spoken}{header}"


def why_unreachable(facts: ProbeFacts) -> str:
    """Empty if something answers there."""
    return facts.dns_error or facts.connect_error or ("it accepts connections and says nothing" if facts.silent else "")


def peer_url_stands_out(facts: ProbeFacts, member: ListedMember) -> bool:
    """Peer ports are often closed to outsiders, so one that cannot be reached matters only if others can."""
    reached = {member_id for member_id, peer in facts.peers.items() if not why_unreachable(peer)}
    return member.id in facts.peers and member.id not in reached and bool(reached)


def member_step(facts: ProbeFacts, member: ListedMember) -> ProbeStep:
    """One line for all that `--cluster` found at a member's URLs."""
    client, peer = facts.members.get(member.id), facts.peers.get(member.id)
    ok, parts = bool(member.client_urls), [", ".join(member.client_urls) or "no client URL, so it has never joined"]
    if client is not None and client.steps:
        about_others = client.survey.about_others if client.survey else ()
        failed = next((step for step in client.steps if not step.ok and step.step not in about_others), None)
        shown = next((step for step in client.steps if step.step == "status"), client.steps[-1])
        ok, parts[0] = not failed, f"{parts[0]}  {f'{failed.step}: {failed.detail}' if failed else shown.detail}"
        if client.survey and client.survey.node not in (0, member.id):
            ok, parts = False, [*parts, "that is another member"]
    elif member.client_urls:
        parts[0] += ": not checked"
    if peer is not None:
        ok = ok and not peer_url_stands_out(facts, member)
        state = "answers" if peer.survey else "is open, but could not be asked"
        parts.append(f"peer URL {peer.target} {f'is unreachable: {why}' if (why := why_unreachable(peer)) else state}")
    own = facts.survey.cluster_id if facts.survey else 0
    ids = {probe.survey.cluster_id for probe in (client, peer) if probe and probe.survey} - {0}
    if own and ids - {own}:
        ok, parts = False, [*parts, f"it belongs to cluster {min(ids - {own}):x}, not {own:x}"]
    elif ids:
        parts.append(f"cluster {min(ids):x}")
    return ProbeStep(step=member.name or f"{member.id:x}", ok=ok, detail="; ".join(parts))


def _steps(facts: ProbeFacts) -> Iterator[_Step]:
    if facts.addresses or facts.dns_error:
        yield "dns", facts.dns_error is None, facts.dns_error or ", ".join(facts.addresses)
    if facts.dns_error is None:
        yield "tcp", facts.connect_error is None, facts.connect_error or "connected"
    if not facts.is_private:
        expected = ("alpn", "http2", "grpc") if facts.survey and facts.survey.needs_no_grpc else ()
        for step, ok, detail in _protocol_steps(facts):
            yield (
                (step, True, f"not needed on this port: {detail}")
                if step in expected and not ok
                else (step, ok, detail)
            )
    if facts.login is not None:
        yield "login", not facts.login.failed, facts.login.detail
    if facts.survey is not None:
        yield from facts.survey.steps()


def _protocol_steps(facts: ProbeFacts) -> Iterator[_Step]:
    if facts.handshake is not None:
        yield from _tls_steps(facts, facts.handshake)
    if facts.http2 is not None and not (facts.speaks_tls and facts.handshake and facts.handshake.tls.alert):
        yield from _http2_steps(facts.http2)
    if call := facts.grpc:
        answered = call.outcome == "status"
        yield "grpc", answered, f"answers calls, in {format_duration(call.seconds)}" if answered else str(call)
    if facts.not_serving or facts.unavailable:
        yield "serving", False, f"its health check got {'NOT_SERVING' if facts.not_serving else facts.grpc}"
    if facts.services is not None:
        yield "services", True, ", ".join(facts.services) or "none"
    answered_pages = [f"GET {path}: {page.status}" for path, page in facts.pages.items() if page.status]
    if facts.pages and not facts.speaks_grpc_or_hangs and (answered_pages or facts.grpc is None):
        yield "http1", bool(answered_pages), "; ".join(answered_pages) or str(next(iter(facts.pages.values())))
    if facts.needs_proxy_header:
        yield "proxy-header", True, "answers once a PROXY header comes first"


def _tls_steps(facts: ProbeFacts, handshake: Handshake) -> Iterator[_Step]:
    tls = handshake.tls
    if not facts.speaks_tls:
        yield "tls", not facts.wants_tls and facts.answers, f"none: to a hello it {REPLIES[handshake.reply]}"
        return
    if tls.version is None and tls.certificate is None and tls.verify_code is None:
        yield "tls", False, f"alert {tls.alert}" if tls.alert else tls.error or "the handshake did not finish"
        return
    yield "tls", True, tls.version or "spoken"
    about = []
    if certificate := tls.certificate:
        about = [f"for {', '.join(certificate.names) or 'no name'}, until {certificate.not_after[:10]}"]
    yield "certificate", tls.verify_code is None, "; ".join([tls.verify_error or "verified", *about])
    if tls.version:
        yield "alpn", tls.alpn == "h2", tls.alpn or "none selected"
    if tls.alert or (handshake.demands_certificate and facts.own_certificate is None):
        yield "client-cert", False, f"refused with the alert {tls.alert}" if tls.alert else "required"


def _http2_steps(http2: Http2) -> Iterator[_Step]:
    if http2.reply != "h2":
        yield "http2", False, f"to the preface it {REPLIES[http2.reply]}"
    elif http2.goaway is not None and http2.ping_s is None:
        yield "http2", False, f"GOAWAY {codes.error_name(http2.goaway[0])} {http2.goaway[1]}".strip()
    else:
        named = [f"{name} {http2.settings[key]}" for key, name in _SETTING_NAMES.items() if key in http2.settings]
        yield (
            "http2",
            True,
            f"{'over TLS' if http2.over_tls else 'plaintext'}; SETTINGS: {', '.join(named) or 'defaults'}",
        )
        answered = http2.ping_s is not None
        yield "ping", answered, f"answered in {format_duration(http2.ping_s or 0)}" if answered else "not answered"
