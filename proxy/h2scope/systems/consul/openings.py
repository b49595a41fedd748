"""Mismatches on Consul's RPC port, where a type byte comes first."""

from h2scope.diagnosis.cause import Verdict, rival
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.diagnosis.openings.case import PROMPT, Case, MutePort, closed_mutely
from h2scope.systems.consul import causes
from h2scope.systems.consul.survey import ConsulSurvey

TLS_BYTES = ("consul-03", "consul-07")
# What Go's TLS says when it has no certificate, before and since Go 1.14.
_NO_CERTIFICATE = (80, 112)
_CARRIED = {"consul-grpc": "gRPC", "h2": "gRPC", "consul-snapshot": "snapshot request"}


_RPC_PORT = ":8300"
_PROBE = "`h2scope probe` on the server's RPC port tells"
_PRIVATE_PORT = rival(causes.RPC_PORT, "it is Consul's RPC or gossip port (8300, 8301)", "`h2scope probe` tells")
_WANTS_TLS = rival(causes.AGENT_WITHOUT_TLS, "the server has verify_incoming, and wants TLS", _PROBE)
_TOO_MANY = rival("connection-limit", "this address is at rpc_max_conns_per_client", "read the server's log")
_NO_STREAMING = rival(causes.STREAMING_OFF, "streaming is off on the server, or it is older than 1.9", _PROBE)


class TypeBytes(Detector):
    @explains(Case)
    def explain(self, case: Case) -> Answer:
        verdict = _explain_type_byte(case)
        return [verdict] if verdict else None

    @explains(MutePort)
    def guess(self, port: MutePort) -> Answer:
        case = port.case
        if case.link.listener.upstream.endswith(_RPC_PORT) or any(name.startswith("consul-") for name in case.answered):
            summary = f"{case.server} hangs up on {case.spoken}, and looks like Consul's server RPC port"
            return [causes.RPC_PORT.seen(summary, [*port.evidence, "the client sent no type byte", case.left_open()])]
        port.candidates.append(_PRIVATE_PORT)
        return None


def _explain_type_byte(case: Case) -> Verdict | None:
    link = case.link
    if link.listener.ends_tls and link.client.tls is None and link.protocol.startswith("consul-"):
        summary = (
            f"h2scope's listener {link.listener.listen} expects a TLS hello, but Consul agents send a type byte first"
        )
        return causes.TLS_ENDED.seen(summary, [link.client_line], "certain")
    announced = next((prefix[-2:] for prefix in link.prefixes if prefix in TLS_BYTES), None)
    if announced and link.client.speaks != "tls":
        return _broken_promise(case, announced)
    tls = link.client.tls
    if announced and tls and tls.alert_from == "upstream" and tls.alert_value in _NO_CERTIFICATE:
        summary = f"the Consul agent began TLS, but {case.server} has no certificate to answer with"
        evidence = [f"a TLS hello after the type byte {announced} got the alert {tls.alert}", *case.exchange()]
        return causes.SERVER_WITHOUT_TLS.seen(summary, evidence)
    refused = closed_mutely(link) and link.closed_at - link.client.first_byte_at < PROMPT
    return _refused_plaintext(case) if refused and link.protocol.startswith("consul-") and not announced else None


def _broken_promise(case: Case, announced: str) -> Verdict:
    link = case.link
    carried = _CARRIED.get(link.protocol, "RPC")
    summary = f"the Consul client announced TLS with the byte {announced} and then sent its {carried} in plaintext"
    type_bytes = " ".join(prefix[-2:] for prefix in link.prefixes if prefix.startswith("consul-"))
    body = "the HTTP/2 preface" if link.client.speaks == "h2" else "plaintext"
    evidence = [f"it began with {type_bytes} and {body}; after {announced} a server expects a TLS hello (16 03)"]
    if closed_mutely(link):
        summary += f", so {case.server} hung up"
    evidence += [
        *case.exchange(),
        "a Consul server logs this as `tls: first record does not look like a TLS handshake`",
    ]
    cause = causes.SNAPSHOT_TLS_BYTE if link.protocol == "consul-snapshot" else causes.TLS_BYTE
    return cause.seen(summary, evidence, "certain", key=carried)


def _refused_plaintext(case: Case) -> Verdict | None:
    link, facts, evidence = case.link, case.probe(), case.exchange()
    is_grpc = "consul-08" in link.prefixes  # 09 is gRPC too, but has nothing to do with streaming
    found = facts.survey if facts and isinstance(facts.survey, ConsulSurvey) else ConsulSurvey()
    if found.tls and not found.yamux:
        summary = f"{case.server} is a Consul server that requires TLS, but the agent spoke plaintext"
        evidence.append("a probe was answered after the TLS byte 03, and not in plaintext")
        return causes.AGENT_WITHOUT_TLS.seen(summary, evidence, "certain")
    if is_grpc and (found.yamux and not found.grpc if facts else "consul-yamux" in case.answered):
        summary = f"{case.server} is a Consul server that serves no streaming, but the agent asks for it"
        evidence.append("it answers plaintext yamux (type byte 04), so it does not insist on TLS")
        return causes.STREAMING_OFF.seen(summary, evidence, "certain" if facts else "likely")
    if facts is not None or link.protocol in case.answered:
        return None
    summary = f"{case.server} hangs up on {case.spoken} without a byte; the cause is open"
    cause, first = (causes.STREAMING_OFF, [_NO_STREAMING]) if is_grpc else (causes.AGENT_WITHOUT_TLS, [])
    return cause.seen(summary, [*evidence, case.left_open()], "possible", candidates=[*first, _WANTS_TLS, _TOO_MANY])
