"""The history as JSON, and what is added to it as server-sent events."""

from collections.abc import AsyncGenerator, Iterator
from functools import partial

import trio

from h2scope import events
from h2scope.admin.context import AdminContext
from h2scope.admin.messages import object_with_list
from h2scope.admin.pacer import Pacer
from h2scope.outputs.history import Entry, History

BATCH = 100
HEARTBEAT_SECONDS = 15.0
# Lets events gather, so that a busy proxy writes to a reader a few times a second and not once an event.
GATHER_SECONDS = 0.02


def history_json(history: History, after: int) -> Iterator[bytes]:
    batches = ([b",".join(b"[%d,%b]" % entry for entry in batch)] for batch in entries_after(history, after))
    return object_with_list({"last": history.last, "held": history.held}, "events", batches)


def entries_after(history: History, after: int) -> Iterator[list[Entry]]:
    """In batches, up to the event that is the latest now."""
    last = history.last

    def batches(place: int) -> Iterator[list[Entry]]:
        while batch := [entry for entry in history.after(place, BATCH) if entry[0] <= last]:
            place = batch[-1][0]
            yield batch

    return batches(after)


async def follow(context: AdminContext, pacer: Pacer, place: int) -> AsyncGenerator[bytes, None]:
    yield b": following\n\n"
    while True:
        if place == context.history.last:
            with trio.move_on_after(HEARTBEAT_SECONDS):
                await context.history.wait_past(place)
                await trio.sleep(GATHER_SECONDS)
        data, place = await pacer.run(partial(_messages, context, place))
        yield data or b":\n\n"


def _messages(context: AdminContext, place: int) -> tuple[bytes, int]:
    """The events after `place`, led by a `log_dropped` if some are gone; and the reader's new place."""
    batch = context.history.after(place, BATCH)
    reached = batch[-1][0] if batch else context.history.last
    data = b"".join(b"id: %d\ndata: %b\n\n" % entry for entry in batch)
    if lost := reached - place - len(batch):
        dropped = events.LogDropped(sink="/api/events", count=lost)
        context.scope.stamp(dropped, context.clock())
        data = b"data: %b\n\n%b" % (events.encode(dropped), data)
    return data, reached
