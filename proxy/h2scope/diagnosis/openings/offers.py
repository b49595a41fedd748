"""A TLS hello that was refused, compared with what the port accepts from a probe."""

from h2scope.diagnosis.cause import Cause, Verdict
from h2scope.diagnosis.certificates import certificate_lines, covers
from h2scope.diagnosis.openings.case import Case
from h2scope.diagnosis.tls import HANDSHAKE_FAILED
from h2scope.events import TlsFacts

_HANDSHAKE_FAILURE, _PROTOCOL_VERSION, _INSUFFICIENT_SECURITY, _UNRECOGNIZED_NAME = 40, 70, 71, 112

# fmt: off
NO_SHARED_VERSION = Cause("tls-version-mismatch", HANDSHAKE_FAILED,
    "Let the side with the older TLS use a newer version, which may take a newer runtime; or change the versions that "
    "the other allows ({tls-versions}).", confidence="certain", key="version")
NO_SHARED_CIPHER = Cause("no-shared-cipher", HANDSHAKE_FAILED,
    "Allow a cipher suite and a curve on both sides that suit the certificate's type of key ({tls-versions}).",
    key="cipher", check="list what the port accepts with `openssl s_client -cipher`, and compare it with the client's")
UNKNOWN_NAME = Cause("server-name-unknown", HANDSHAKE_FAILED,
    "The server chooses its certificate by the name in the hello, and a client that dials an address sends none. Have "
    "the client ask for a name that it serves ({override-name}).", key="name",
    check="`h2scope probe --server-name` with the client's name tells")
# fmt: on


def compare_offer(case: Case, tls: TlsFacts) -> Verdict | None:
    alert, offered = tls.alert_value, " and ".join(tls.versions_offered) or "an unknown version"
    evidence = [f"the {tls.alert_from} sent the TLS alert {tls.alert} ({alert})", case.link.client_line]
    if tls.alert_from == "client":
        summary = f"the client offered {offered}, and refuses the {tls.version} that {case.server} answered with"
        return NO_SHARED_VERSION.seen(summary, evidence) if alert == _PROTOCOL_VERSION and tls.version else None
    asked = f"asked for the name {tls.server_name}" if tls.server_name else "asked for no name"
    if alert == _UNRECOGNIZED_NAME:
        return UNKNOWN_NAME.seen(f"the client {asked}, and {case.server} has no certificate for that", evidence)
    if alert not in (_PROTOCOL_VERSION, _HANDSHAKE_FAILURE, _INSUFFICIENT_SECURITY):
        return None
    facts = case.probe()
    port = facts.handshake.tls if facts and facts.handshake and facts.handshake.tls.version else None
    if alert == _PROTOCOL_VERSION:
        summary = f"the client offers {offered}, which {case.server} does not accept"
        return NO_SHARED_VERSION.seen(summary + (f"; it speaks {port.version}" if port else ""), evidence)
    if port is None:
        return None
    evidence += [f"the client offered {offered}, and {asked}", *certificate_lines(port.certificate)]
    summary = f"{case.server} accepts none of the client's cipher suites, though it shakes hands with a probe"
    if not tls.server_name or (port.certificate and covers(port.certificate, tls.server_name)):
        return NO_SHARED_CIPHER.seen(summary, evidence)
    candidates = [NO_SHARED_CIPHER.as_rival("they share no cipher suite"), UNKNOWN_NAME.as_rival(f"it {asked}")]
    summary = f"{case.server} refuses the client's hello, though it shakes hands with a probe"
    return NO_SHARED_CIPHER.seen(summary, evidence, candidates=candidates)
