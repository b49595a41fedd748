"""Requests that were refused, and that break the rules of HTTP/2 or gRPC."""

import re
from collections.abc import Sequence

from h2scope.diagnosis.calls.violations import PROTOCOL_VIOLATION, Accusation
from h2scope.diagnosis.cause import Cause, Verdict
from h2scope.diagnosis.detector import Answer, Detector, explains
from h2scope.state.observations import Failed, SeenLink
from h2scope.state.timers import SHORTEST_TIMER
from h2scope.wire import codes
from h2scope.wire.flaws import Flaw

_REFUSALS = (400, 405, 415, 421, 505)
_PROTEST = re.compile(r"header|metadata|malformed|illegal|invalid|missing|bad |expected", re.IGNORECASE)

# fmt: off
CAUSES = [
    Cause("forbidden-header", PROTOCOL_VIOLATION,
        "Stop sending that header. If the client copies it from an HTTP/1 request into its metadata, or a proxy in "
        "front forwards it, leave out the headers that belong to one connection."),
    Cause("bad-header-name", PROTOCOL_VIOLATION,
        "Use only small letters, digits, `-`, `_` and `.` in the names of metadata."),
    Cause("bad-header-value", PROTOCOL_VIOLATION,
        "Strip line breaks and spaces from the ends of that value, as a token that is read from a file needs. Send "
        "anything but ASCII as base64, under a name that ends in `-bin`."),
    Cause("bad-pseudo-header", PROTOCOL_VIOLATION,
        "Do not copy names that begin with a colon into a call's metadata. A request has each pseudo-header once, "
        "ahead of all other headers."),
    Cause("bad-path", PROTOCOL_VIOLATION,
        "Call the method by its full name, /package.Service/Method, with no prefix. Check any rewriting of paths in a "
        "proxy in front."),
    Cause("authority-is-a-path", PROTOCOL_VIOLATION,
        "Set the client's authority to a host name, such as localhost ({authority})."),
    Cause("bad-authority", PROTOCOL_VIOLATION,
        "Give the client a plain host and port as its authority ({authority}), and send no `host` in its metadata."),
    Cause("not-a-post", PROTOCOL_VIOLATION, "Make gRPC calls with POST."),
    Cause("te-missing", PROTOCOL_VIOLATION,
        "Have the client send `te: trailers`. If it does, a proxy in front strips it, and must pass it on."),
    Cause("bad-grpc-timeout", PROTOCOL_VIOLATION,
        "Set the deadline through the gRPC library, and do not write or forward `grpc-timeout` as metadata."),
]
# fmt: on
_BY_FLAW = {cause.name: cause for cause in CAUSES}


class Requests(Detector):
    @explains(Failed)
    def refused(self, call: Failed) -> Answer:
        ending = call.ending
        if not call.flaws or ending.by != "upstream" or call.response.bytes or call.age >= SHORTEST_TIMER:
            return None
        is_protest = ending.code == codes.PROTOCOL_ERROR or ending.http_status in _REFUSALS
        flaws = [
            flaw
            for flaw in call.flaws
            if _is_named(flaw, call.message)
            or (flaw.name == "bad-path" and ending.status == codes.UNIMPLEMENTED)
            or (not flaw.is_minor and (is_protest or ending.how == "rst_stream"))
        ]
        return self._blame(call.link, flaws, call.lines())

    @explains(Accusation)
    def dismissed(self, seen: Accusation) -> Answer:
        flaws = [flaw for flaw in seen.flaws if not flaw.is_minor] if seen.blames_request else []
        return self._blame(seen.link, flaws, seen.lines())

    def _blame(self, link: SeenLink, flaws: Sequence[Flaw], evidence: list[str]) -> list[Verdict] | None:
        """A flaw with which another call has succeeded is not the reason."""
        flaws = [flaw for flaw in flaws if not self.desk.samples.is_tolerated(link.listener.name, flaw, self.desk.now)]
        if not flaws:
            return None
        besides = [f"also wrong is the client's {flaw.words}" for flaw in flaws[1:]]
        summary = f"{link.server} rejects the client's {flaws[0].words}"
        return [_BY_FLAW[flaws[0].name].seen(summary, [*besides, *evidence], key=f"{flaws[0].name} {flaws[0].header}")]


def _is_named(flaw: Flaw, message: str) -> bool:
    return flaw.header.strip(":").lower() in re.findall(r"[\w.-]+", message.lower()) and bool(_PROTEST.search(message))
