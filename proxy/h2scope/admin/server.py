"""Accepts admin connections and keeps each one's trouble to itself."""

import trio

from h2scope.admin.context import AdminContext
from h2scope.admin.exchange import Exchange
from h2scope.admin.messages import Refused
from h2scope.admin.pacer import Pacer
from h2scope.admin.renewals import Renewals
from h2scope.admin.routes import Routes

MAX_CONNECTIONS = 64
MAX_FOLLOWERS = 16
ACCEPT_PAUSE = 0.1


async def serve_admin(listeners: list[trio.SocketListener], context: AdminContext) -> None:
    """Serve until cancelled, then close the listeners."""
    renewals = Renewals(context)
    server = _AdminPort(context, renewals)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(renewals.keep_sampling)
            for listener in listeners:
                nursery.start_soon(server.accept, listener, nursery)
    finally:
        for listener in listeners:
            listener.socket.close()


class _AdminPort:
    def __init__(self, context: AdminContext, renewals: Renewals) -> None:
        self._context = context
        self._pacer = Pacer()
        self._routes = Routes(context, self._pacer, renewals)
        # Ordered by their latest request. When they are too many the first one goes, so that stalled peers cannot
        # lock out a health check. Followers of the event stream are counted apart.
        self._connections: dict[trio.CancelScope, None] = {}
        self._followers: set[trio.CancelScope] = set()

    async def accept(self, listener: trio.SocketListener, nursery: trio.Nursery) -> None:
        while True:
            try:
                stream = await listener.accept()
            except OSError:
                # Out of descriptors or memory. The peer waits in the backlog.
                await trio.sleep(ACCEPT_PAUSE)
                continue
            if len(self._connections) >= MAX_CONNECTIONS:
                stalest = next(iter(self._connections))
                del self._connections[stalest]
                stalest.cancel()
            connection = trio.CancelScope()
            self._connections[connection] = None
            nursery.start_soon(self._serve, stream, connection)

    async def _serve(self, stream: trio.SocketStream, connection: trio.CancelScope) -> None:
        exchange = Exchange(stream, self._pacer)
        try:
            with connection, stream.socket:
                while await self._serve_request(exchange, connection) and exchange.start_next():
                    pass
                await exchange.finish()
        except* (trio.BrokenResourceError, trio.TooSlowError):
            pass
        except* Exception as errors:
            self._report(errors.exceptions[0])
        finally:
            self._connections.pop(connection, None)
            self._followers.discard(connection)

    async def _serve_request(self, exchange: Exchange, connection: trio.CancelScope) -> bool:
        try:
            request = await exchange.read_head()
            if request is None:
                return False
            self._connections.pop(connection, None)
            self._connections[connection] = None
            self._routes.admit(request)
            request.body = await exchange.read_body(request)
            try:
                answer = await self._routes.answer(request)
            except Refused:
                raise
            except Exception as error:
                self._report(error)
                raise Refused(500, "h2scope failed to answer; its log has an internal_error event") from None
            if answer.endless:
                self._follow(connection)
        except Refused as refusal:
            answer = refusal.answer
        await exchange.send(answer)
        return not answer.endless

    def _follow(self, connection: trio.CancelScope) -> None:
        if len(self._followers) >= MAX_FOLLOWERS:
            raise Refused(503, f"{MAX_FOLLOWERS} readers already follow the events", {"retry-after": "5"})
        self._connections.pop(connection, None)
        self._followers.add(connection)

    def _report(self, error: Exception) -> None:
        self._context.scope.internal_error("admin", error, self._context.clock())
