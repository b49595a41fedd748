"""HTTP/1 on one admin connection, with a bound on every size and every wait."""

from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from urllib.parse import parse_qsl, urlsplit

import h11
import trio

from h2scope.admin.messages import Answer, Refused, Request
from h2scope.admin.pacer import SLICE_BYTES, Pacer, take_slice

MAX_HEAD = 16 << 10
MAX_BODY = 1 << 20
READ_SIZE = 4096
# Longer than the usual scrape intervals, so that Prometheus keeps its connection.
IDLE_SECONDS = 75.0
BODY_SECONDS = 10.0
SEND_SECONDS = 10.0
LINGER_SECONDS = 1.0

EVERY_ANSWER = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
}


class Exchange:
    """Raises `trio.TooSlowError` when the peer stalls, and `trio.BrokenResourceError` when it is gone."""

    def __init__(self, stream: trio.SocketStream, pacer: Pacer) -> None:
        self._stream = stream
        self._pacer = pacer
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._head_only = False

    async def read_head(self) -> Request | None:
        """The next request without its body, or None if there will be none."""
        self._head_only = False
        with trio.fail_after(IDLE_SECONDS):
            head = await self._next_event()
        if not isinstance(head, h11.Request):
            return None
        if head.method == b"PRI":
            # Not a GOAWAY: after SETTINGS, gRPC clients take the port for a healthy one and reconnect without a pause.
            raise Refused(505, "this is h2scope's admin port, which speaks HTTP/1; send gRPC to its --listen address")
        self._head_only = head.method == b"HEAD"
        try:
            target = urlsplit(head.target.decode("latin-1"))
            query = dict(parse_qsl(target.query, keep_blank_values=True, max_num_fields=32))
        except ValueError:
            raise Refused(400, "the request's URL is malformed") from None
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Request("GET" if self._head_only else head.method.decode(), target.path, query, headers)

    async def read_body(self, request: Request) -> bytes:
        too_large = Refused(413, "the request's body is over 1 MiB")
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        if self._http.they_are_waiting_for_100_continue:
            await self._write(self._http.send(h11.InformationalResponse(status_code=100, headers=[])))
        body = bytearray()
        with trio.fail_after(BODY_SECONDS):
            while isinstance(part := await self._next_event(SLICE_BYTES), h11.Data):
                body += part.data
                if len(body) > MAX_BODY:
                    raise too_large
        return bytes(body)

    async def send(self, answer: Answer) -> None:
        body = answer.body
        headers = {**EVERY_ANSWER, "content-type": answer.content_type, **answer.headers}
        if isinstance(body, bytes):
            headers["content-length"] = str(len(body))
        if self._http.their_state is not h11.DONE:
            headers["connection"] = "close"
        reason = HTTPStatus(answer.status).phrase
        head = h11.Response(status_code=answer.status, reason=reason, headers=list(headers.items()))
        await self._write(self._http.send(head))
        if not self._head_only:
            await self._send_body(answer)
        await self._write(self._http.send(h11.EndOfMessage()))

    def start_next(self) -> bool:
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        return True

    async def finish(self) -> None:
        """Closing with unread bytes would send a reset, which can overtake the answer."""
        with trio.move_on_after(LINGER_SECONDS):
            await self._stream.send_eof()
            await self._wait_for_close()

    async def _send_body(self, answer: Answer) -> None:
        body = answer.body
        if isinstance(body, bytes):
            for start in range(0, len(body), SLICE_BYTES):
                await self._send_data(body[start : start + SLICE_BYTES])
        elif isinstance(body, Iterator):
            last = False
            while not last:
                data, last = await self._pacer.run(partial(take_slice, body))
                await self._send_data(data)
        else:
            async with aclosing(body), trio.open_nursery() as nursery:
                nursery.start_soon(self._fail_on_close)
                async for data in body:
                    await self._send_data(data)
                nursery.cancel_scope.cancel()

    async def _fail_on_close(self) -> None:
        await self._wait_for_close()
        raise trio.BrokenResourceError

    async def _wait_for_close(self) -> None:
        while await self._stream.receive_some(SLICE_BYTES):
            pass

    async def _send_data(self, data: bytes) -> None:
        if data:
            await self._write(self._http.send(h11.Data(data=data)))

    async def _write(self, data: bytes) -> None:
        if data:
            with trio.fail_after(SEND_SECONDS):
                await self._stream.send_all(data)

    async def _next_event(self, read_size: int = READ_SIZE) -> object:
        try:
            while (event := await self._pacer.run(self._http.next_event)) is h11.NEED_DATA:
                self._http.receive_data(await self._stream.receive_some(read_size))
        except h11.RemoteProtocolError as error:
            # h11's own words quote the request, which can hold a token.
            if error.error_status_hint == 431:
                raise Refused(431, "the request's headers are over 16 KiB") from None
            raise Refused(400, "not an HTTP/1 request; this is h2scope's admin port, without TLS") from None
        return event
