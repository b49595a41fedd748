"""One direction of one stream in the editor: what waits to be sent on it, in order."""

from collections import deque
from collections.abc import Callable

from h2scope.connection.edit.cutter import MessageCutter
from h2scope.connection.edit.holds import Holds
from h2scope.connection.edit.items import ITEM_OVERHEAD, Block, Data, Item
from h2scope.connection.edit.message_stage import MessageStage
from h2scope.connection.edit.receipts import Receipts
from h2scope.state.stream import Stream


class Lane:
    def __init__(self, stream: Stream, from_client: bool, receipts: Receipts) -> None:
        self._receipts = receipts
        self.stream = stream
        self.from_client = from_client
        self.half = stream.request if from_client else stream.response
        self.queue: deque[Item] = deque()
        self.holds = Holds()
        self.stage: MessageStage | None = None
        # Payload in the queue, and an estimate of all the memory it takes.
        self.queued_bytes = 0
        self.weight = 0
        # Window that the sender has a right to and has not been given; negative when it has been given too much.
        self.owed = 0
        # What the sender has sent, as opposed to what the receiver has got.
        self.sender_started = receipts.has_begun(stream)
        self.sender_done = self.half.ended
        self.encoding = self.half.encoding
        # An ending waits in the queue, so what arrives behind it is never passed on.
        self.doomed = False
        # Waits for the message under way to be passed on whole.
        self.after_message: Callable[[], None] | None = None

    def append(self, item: Item) -> None:
        self.queue.append(item)
        self._weigh(item, 1)

    def pop(self) -> Item:
        item = self.queue.popleft()
        self._weigh(item, -1)
        return item

    def put_back(self, item: Item) -> None:
        self.queue.appendleft(item)
        self._weigh(item, 1)

    def discard(self) -> None:
        self.queue.clear()
        self.queued_bytes = self.weight = 0
        self.stage = self.after_message = None
        self.holds = Holds()

    def gathered_bytes(self) -> int:
        return self.stage.held_bytes if self.stage else 0

    def held_memory(self) -> int:
        return self.weight + (self.stage.held_bytes + self.stage.copied_bytes if self.stage else 0)

    def sender_position(self) -> MessageCutter:
        """Where the sender is in its messages: where the receiver is, and then all that is queued."""
        cutter = self._receipts.position(self.stream)
        for item in self.queue:
            if isinstance(item, Data):
                cutter.cut(item.payload)
        return cutter

    def rest_of_message(self) -> int:
        """Of the message that is partly written, or of its prefix."""
        return self._receipts.position(self.stream).to_boundary()

    def _weigh(self, item: Item, sign: int) -> None:
        size = len(item.payload) if isinstance(item, Data) else 0
        self.queued_bytes += sign * size
        self.weight += sign * (size + ITEM_OVERHEAD + (item.head.size if isinstance(item, Block) else 0))
