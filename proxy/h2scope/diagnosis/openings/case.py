"""One connection under examination."""

from typing import NamedTuple

from h2scope.diagnosis.detector import Desk
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.events import Candidate
from h2scope.state.observations import SeenLink
from h2scope.state.units import format_duration, format_size
from h2scope.wire import codes

# A peer that dislikes what it hears says so within this long.
PROMPT = 5.0


class Case:
    """An explanation that calls `probe()` is held back until a probe has run, and then asked for again."""

    def __init__(self, link: SeenLink, desk: Desk, facts: ProbeFacts | None, answered: set[str]) -> None:
        self.link, self.server, self.spoken = link, link.server, link.spoken
        self.desk = desk
        # The protocols in which this upstream has lately answered other connections.
        self.answered = answered
        self.wants_probe = False
        self._facts = facts

    def probe(self) -> ProbeFacts | None:
        self.wants_probe = True
        return self._facts

    def left_open(self) -> str:
        """For the evidence of a verdict that has candidates."""
        tried = "a probe did not settle it" if self.desk.may_probe and self.wants_probe else "nothing was probed"
        return tried if self._facts else f"{tried}; `h2scope probe {self.link.listener.upstream}` may"

    def exchange(self) -> list[str]:
        link = self.link
        answer = format_size(link.upstream.bytes) if link.upstream.bytes else "nothing"
        line = "inside TLS, " * link.is_decrypted + f"the client sent {format_size(link.client.bytes)}"
        line += f" of {self.spoken}" if link.client.bytes else ""
        line += f"; the upstream sent {answer}"
        if link.closed_by is not None:
            how = "reset" if link.closed_how == "reset" else "closed"
            line += f"; the {link.closed_by} {how} after {format_duration(link.closed_at - link.opened_at)}"
        return [line, link.client_line]


class MutePort(NamedTuple):
    """A question for the systems: nothing has told why this upstream hangs up. Does it look like a port of yours?"""

    case: Case
    evidence: list[str]
    # A system that does not claim it may add itself here.
    candidates: list[Candidate]


def closed_mutely(link: SeenLink) -> bool:
    """The upstream hung up without a byte, and not merely because the client had."""
    upstream = link.upstream
    if upstream.bytes or not link.connected or link.closed_by == "proxy":
        return False
    return link.closed_by == "upstream" or (upstream.closed is not None and link.half_closes)


def turned_away(link: SeenLink) -> bool:
    """The upstream began HTTP/2, but at once called the connection a protocol error."""
    sent = link.upstream.goaway
    return (
        sent is not None
        and (sent.code, sent.last_stream, sent.rule) == (codes.PROTOCOL_ERROR, 0, None)
        and not link.client.violation
        and sent.at - link.client.first_byte_at < PROMPT
    )


def wants_https(link: SeenLink) -> bool:
    return link.client.speaks == "http1" and b"\r\n\r\nClient sent an HTTP request" in link.upstream.opening


def choked_on_proxy_header(link: SeenLink) -> bool:
    upstream = link.upstream
    if not link.prefixes or not link.prefixes[0].startswith("proxy-"):
        return False
    if link.is_decrypted:
        return False  # the header came ahead of a handshake that worked
    if upstream.opening[9:12] == b"400" and upstream.speaks == "http1":
        return True
    served = {
        "h2": link.served,
        "tls": link.client.tls is not None and link.client.tls.negotiated,
    }.get(link.client.speaks, upstream.bytes > 0)
    return not served and link.closed_by == "upstream" and link.closed_at - link.opened_at < PROMPT


def never_opened(link: SeenLink) -> bool:
    """What became of its calls is then no news."""
    unanswered = link.upstream.speaks != link.client.speaks and (link.upstream.bytes > 0 or link.closed_by != "client")
    return (unanswered and link.closed_by is not None and link.closed_by != "proxy") or (
        turned_away(link) or wants_https(link) or choked_on_proxy_header(link)
    )
