"""Messages and metadata that were too large for their receiver."""

import re
from collections.abc import Callable

from h2scope.diagnosis.cause import Cause, Kind, rival
from h2scope.diagnosis.signs import Sign, ends, said
from h2scope.state.limits import KIB, MIB
from h2scope.state.observations import Ended, Failed
from h2scope.state.units import format_size
from h2scope.wire import codes

# What gRPC clients accept unless told otherwise.
DEFAULT_MESSAGE_LIMIT = 4 * MIB
# Below this, a refusal is unlikely to be about the size of the headers.
LARGE_HEADERS = 4 * KIB
# How the libraries give the size of a message that they would not read.
_STATED_SIZE = re.compile(r"(?:eceived message larger than max \(|exceeds maximum size [0-9]+: )([0-9]{1,12})")


def _is_passed_on(call: Failed) -> bool:
    """The error is about a larger message than this call has carried, so the handler got it from a call of its own."""
    stated, request = _STATED_SIZE.search(call.message), call.request
    is_measured = request.encoding in ("", "identity") and request.message_size + request.messages > 0
    return stated is not None and is_measured and int(stated[1]) > max(request.bytes, request.message_size)


def would_not_read(*texts: str, also: Callable[[Failed], object] = bool) -> Sign[Failed]:
    """The server says in these words that this call's own request is over its limit."""
    return ends(saying=texts, also=lambda call: also(call) and not _is_passed_on(call))


def _refused_large_headers(call: Failed) -> bool:
    ending, limit = call.ending, call.link.upstream.header_limit or 2 * LARGE_HEADERS
    refused = ending.by != "client" and (ending.how == "rst_stream" or ending.http_status == 400) and call.age < 1
    return refused and call.request.header_bytes > limit


def _with_limit(call: Failed) -> list[str]:
    limit = call.link.upstream.header_limit
    return call.lines() + ([f"it announces a limit of {format_size(limit)}"] if limit else [])


def _refused_request(call: Failed) -> str:
    sent = call.request.message_size or call.request.bytes * call.request.ended
    size = f" of {format_size(sent)}" if sent else ""
    return f"{call.sender} refused a request{size} to {call.method} as too large"


def _large_answer(call: Failed) -> str:
    return (
        f"{call.method} was answered with {format_size(call.response.header_bytes)} of headers or trailers, over "
        f"the {format_size(call.link.client.header_limit)} that the client accepts, so the client never sees the real "
        "status"
    )


def _declined(call: Ended, over_default: bool) -> bool:
    """Some clients turn a response down with a plain cancel, which passes for routine."""
    ending, response = call.ending, call.response
    if ending.by != "client" or ending.how != "rst_stream" or call.at_deadline or not response.message_size:
        return False
    is_over = response.message_size > DEFAULT_MESSAGE_LIMIT
    return is_over == over_default and (
        ending.code == codes.ENHANCE_YOUR_CALM or (is_over and response.message_left > 0)
    )


# For the settings of a client.
DECLINES = Sign(Ended, lambda call: call.ending.by == "client", looks="RST_STREAM from the client")
OVER_CLIENT_HEADER_LIMIT = Sign(
    Failed,
    lambda call: call.response.header_bytes > call.link.client.header_limit > 0,
    looks="headers or trailers over the client's MAX_HEADER_LIST_SIZE",
)
_HEADERS_REFUSED = "{sender} refused the {request.header_bytes:size} of headers of {method}"
_DECLINED = "the client reset {method} on learning that the response is {response.message_size:size}, over its limit"
_ANNOUNCED = ["the message announced {response.message_size} bytes; clients accept 4MiB unless told otherwise"]
# fmt: off
METADATA_TOO_LARGE = Kind("metadata-too-large", "error",
    "Request headers were refused or made a proxy end the connection, or a response's trailers hide its real status.",
    "Shrink the metadata (often a token), or raise the receiver's limits ({max-metadata}). {metadata-default}")
LARGE_TRAILERS = Cause("response-metadata-too-large", METADATA_TOO_LARGE,
    "Shorten the server's error text or trailers, or raise the client's limit on metadata.",
    when=OVER_CLIENT_HEADER_LIMIT, summary=_large_answer, confidence="certain", key="response",
    measures=["response-headers"], in_client=True)
HEADERS_TOO_LARGE = Cause("request-metadata-too-large", METADATA_TOO_LARGE,
    when=ends(http=[431]), summary=_HEADERS_REFUSED, evidence=_with_limit, confidence="certain",
    measures=["request-headers"])
LARGE_HEADERS_REFUSED = Cause("large-metadata-refused", METADATA_TOO_LARGE,
    when=ends(also=_refused_large_headers), summary=_HEADERS_REFUSED, evidence=_with_limit,
    measures=["request-headers"], check="make the call again with less metadata")

MESSAGE_TOO_LARGE = Kind("message-too-large", "error",
    "A message was over its sender's or its receiver's limit. The finding gives the size, and says whose limit it was.",
    "Send less at once, or raise the receiver's limit ({max-request}).")
RESPONSE_DECLINED = Cause("response-too-large", MESSAGE_TOO_LARGE,
    "Read in pages ({page-size}), or raise the client's limit on the size of a response.",
    when=Sign(Ended, lambda call: _declined(call, True)), summary=_DECLINED, evidence=_ANNOUNCED, key="response",
    measures=["response-message"], in_client=True)
SMALL_RESPONSE_DECLINED = Cause("response-over-lowered-limit", RESPONSE_DECLINED, confidence="possible", rivals=[
        rival("response-over-lowered-limit", "the client has a lower limit than usual", "read the client's error"),
        rival("reset-calm", "the client is short of memory", "see whether smaller responses fail too")],
    when=Sign(Ended, lambda call: _declined(call, False)), summary=_DECLINED, evidence=_ANNOUNCED,
    measures=["response-message"], in_client=True)
PASSED_ON = Cause("size-error-passed-on", MESSAGE_TOO_LARGE,
    "The limit is not on this call. The server is itself a gRPC client: raise the limit on the size of a response in "
    "the channel that its handler uses, or that on a request in the server that it calls.",
    when=ends("trailers", also=_is_passed_on), key="passed-on", confirmed=True,
    summary="{sender} failed {method} over a larger message than this call has carried, so it passes on the error of "
    "a call of its own")
WOULD_NOT_SEND = Cause("response-over-send-limit", MESSAGE_TOO_LARGE,
    "Read in pages, or raise the server's limit ({max-send}).",
    when=said("trying to send message…larger than max", "sent message larger than max"), key="sending",
    measures=["response-message"],
    summary="{sender} would not send its response to {method}, which is over its own limit", confidence="certain")
REQUEST_TOO_LARGE = Cause("request-too-large", MESSAGE_TOO_LARGE,
    when=ends(http=[413]), summary=_refused_request, confidence="certain", measures=["request-message"])
