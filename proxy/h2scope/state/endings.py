"""How a call ended: the one model of it, and the one place that puts it into words."""

from typing import Literal

import msgspec

from h2scope.events import ConnectionClose, EndKind, Sender
from h2scope.wire import codes

# As a noun; as the fate of the call; and, where one side did it to the other, as the deed of that side.
_WORDS: dict[EndKind, tuple[str, str, str]] = {
    "trailers": ("status {status}", "ended with {status}{said}", ""),
    "http": ("HTTP {http:03}", "was ended by {by}", ""),
    "end_stream": ("END_STREAM without trailers", "was ended by {by}", ""),
    "rst_stream": ("RST_STREAM {code}", "was reset with {code} by {by}", "sent RST_STREAM {code} ({number}) on"),
    "goaway": ("GOAWAY {code}", "was ended by {by}", "sent a GOAWAY that refused"),
    "cut": ("the end of its connection", "was cut when {by} closed the connection", "closed the connection, cutting"),
    "unseen": ("no ending that was seen", "was ended by {by}", ""),
}
_SENDERS = {"client": "the client", "upstream": "the next hop", "proxy": "h2scope"}


class Ending(msgspec.Struct, frozen=True, gc=False):
    how: EndKind
    by: Sender
    # The gRPC status that the client is left with, and the HTTP/2 error code of the reset or GOAWAY.
    status: int
    code: int | None
    http_status: int
    routine: bool
    # The rule that ended the call or, before that, touched it or its connection.
    rule: str | None
    # The response had begun.
    answered: bool
    # These two are left out where one ending stands for many calls.
    message: str = ""
    at: float = 0.0

    def __str__(self) -> str:
        return self.words("noun")

    def went_well(self) -> bool:
        """As far as can be told: a capture may be unable to read the status of a call that was answered."""
        return self.status == codes.OK or (self.status == codes.UNSEEN and self.routine)

    def words(self, form: Literal["noun", "fate", "deed"]) -> str:
        status, code, said = codes.status_name(self.status), self.code or 0, self.message and f" `{self.message}`"
        return _WORDS[self.how][("noun", "fate", "deed").index(form)].format(
            status=status, said=said, http=self.http_status, code=codes.error_name(code), number=code, by=self.sender
        )

    @property
    def sender(self) -> str:
        return _SENDERS[self.by]


def is_at_deadline(timeout: float, age: float) -> bool:
    """Clients cancel a little early: they start their clock before the request is written."""
    return timeout > 0 and age >= timeout - min(0.25, max(0.002, timeout * 0.25))


def began_unseen(close: ConnectionClose) -> bool:
    """A capture began after it did, so it has no age, and its byte counts are only of its last part.

    The first release had no field to say so.
    """
    return close.joined_late or (not close.age_s and close.protocol == "unknown" and close.how != "error")
