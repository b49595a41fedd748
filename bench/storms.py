"""What incidents do to a proxy. Each storm prepares, yields, and breaks when it is resumed. The soak uses them too."""

import contextlib
import select
import selectors
import socket
import ssl
from collections.abc import Iterator
from contextlib import closing

from bench import h2client
from bench.h2server import BareServer
from bench.settings import Invalid
from tests.support import net

HELD, SHORT = "/bench.Storm/Hold", "/bench.Storm/Call"
UNREAD_BYTES = 300_000
_OPENED_TOGETHER = 500
_PATIENCE = 120


def _hold_streams(group: h2client.Connections, each: int) -> None:
    first, later = h2client.header_blocks(HELD, [None, None])
    for connection in group.all:
        while connection.opened < each:
            for _ in range(min(_OPENED_TOGETHER, each - connection.opened)):
                connection.open(later if connection.opened else first, b"", end=False)
            group.run_until_messages(sum(other.opened for other in group.all))


def cancels(address: str, streams: int) -> Iterator[None]:
    """One connection cancels all its streams in one write."""
    with closing(h2client.Connections(address, 1, lambda *_: None)) as group:
        _hold_streams(group, streams)
        yield
        (connection,) = group.all
        connection.cancel_all()
        connection.open(h2client.header_blocks(HELD, [None, None])[1], b"", end=True)
        group.run_until_messages(streams + 1)


def cuts(address: str, server: BareServer, streams: int, connections: int) -> Iterator[None]:
    """The upstream is killed under open streams, and started again."""
    with closing(h2client.Connections(address, connections)) as group:
        _hold_streams(group, streams // connections)
        yield
        server.kill()
        for connection in group.all:
            _await_any_end(connection.socket)
    server.restart()


def _await_any_end(sock: socket.socket) -> None:
    """A proxy that ends HTTP/2 resets each stream instead of closing, and this reads those until they stop."""
    with contextlib.suppress(ConnectionError):
        while sock.recv(1 << 20):
            poll = select.poll()
            poll.register(sock, select.POLLIN)
            if not poll.poll(5):
                return


def handshakes(address: str, context: ssl.SSLContext, clients: int) -> Iterator[None]:
    """TLS clients connect together, and stay until all have finished their handshakes."""
    yield
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for sock in [stack.enter_context(net.connect(address, _PATIENCE)) for _ in range(clients)]:
            sock.setblocking(False)
            client = context.wrap_socket(sock, server_hostname="localhost", do_handshake_on_connect=False)
            selector.register(stack.enter_context(client), selectors.EVENT_WRITE)
        while selector.get_map():
            if not (ready := selector.select(_PATIENCE)):
                raise Invalid("a handshake did not end")
            for key, _ in ready:
                try:
                    key.fileobj.do_handshake()
                    selector.unregister(key.fileobj)
                except ssl.SSLWantReadError:
                    selector.modify(key.fileobj, selectors.EVENT_READ)


def deaths(address: str, clients: int) -> Iterator[None]:
    """Clients with large windows ask for a large answer, and close without reading it."""
    (block,) = h2client.header_blocks(SHORT, [None])
    with closing(h2client.Connections(address, clients)) as group:
        for connection in group.all:
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
            connection.open(block, b"%d" % UNREAD_BYTES, end=True)
            connection.flush()
        for connection in group.all:
            while len(connection.socket.recv(4096, socket.MSG_PEEK)) < 4096:
                connection.socket.recv(1024)
        yield
