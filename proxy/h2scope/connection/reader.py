"""The base class of what reads one method's messages."""

from mypy_extensions import mypyc_attr

from h2scope.state.endings import Ending
from h2scope.state.link import Link
from h2scope.state.stream import Stream


@mypyc_attr(allow_interpreted_subclasses=True)
class MessageReader:
    """One instance serves all the calls of its method. What it must remember of one goes in `stream.notes`.

    It is shown `data[start:end]`: the start of a message, unzipped, and cut to `request_bytes` or `response_bytes`
    (0: not shown at all).
    """

    def __init__(self, request_bytes: int = 0, response_bytes: int = 0) -> None:
        self.request_bytes = request_bytes
        self.response_bytes = response_bytes

    def request(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        pass

    def response(self, link: Link, stream: Stream, data: bytes, start: int, end: int, now: float) -> None:
        pass

    def offered(self, link: Link, stream: Stream, from_client: bool, message: bytes, now: float) -> None:
        """The start of a message as it arrives, where a rule may yet keep it from its receiver.

        It is what a DATA frame begins with, which in rare cases only looks like a message. The call may have ended.
        """

    def ended(self, link: Link, stream: Stream, ending: Ending) -> None:
        """Called before the call's event is made, if it failed, is logged, or has notes."""
