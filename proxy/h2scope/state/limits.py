"""Every bound on what a peer can make the proxy hold or do."""

from typing import Annotated

import msgspec
from msgspec import Meta

from h2scope.state.units import Size

KIB = 1 << 10
MIB = 1 << 20

Count = Annotated[int, Meta(ge=1)]
Bytes = Annotated[Size, Meta(ge=1)]


class Limits(msgspec.Struct, kw_only=True, frozen=True):
    connections: Annotated[Count, Meta(description="Open connections; more are reset.")] = 20_000
    streams: Annotated[Count, Meta(description="Open streams followed on one connection.")] = 100_000
    total_streams: Annotated[Count, Meta(description="Open streams followed on all connections.")] = 500_000
    header_bytes: Annotated[Bytes, Meta(description="A header block, coded or decoded, or a control frame.")] = 2 * MIB
    header_fields: Annotated[Count, Meta(description="Fields in one header block.")] = 2048
    header_table: Annotated[Bytes, Meta(description="The HPACK table that the proxy keeps for one side.")] = MIB
    continuations: Annotated[Count, Meta(description="CONTINUATION frames in one header block.")] = 256
    resets: Annotated[Count, Meta(description="Routine resets and GOAWAYs logged for one connection in 10 s.")] = 20_000
    idle_frames: Annotated[
        Count, Meta(description="PING, SETTINGS, empty and other frames that carry no call, in a row, in 10 s.")
    ] = 20_000
    unacknowledged_settings: Annotated[Count, Meta(description="SETTINGS frames remembered until their ack.")] = 1000
    message_bytes: Annotated[Bytes, Meta(description="How much of a message is held or unzipped to read it.")] = 4 * MIB
    held_bytes: Annotated[Bytes, Meta(description="What faults may hold back on one connection.")] = 64 * MIB
    total_buffer_bytes: Annotated[Bytes, Meta(description="What all connections together may buffer.")] = 128 * MIB
    methods: Annotated[Count, Meta(description="Method names a listener counts apart; the rest are `other`.")] = 200
    leases: Annotated[Count, Meta(description="Leases followed in one cluster.")] = 50_000
    watches: Annotated[Count, Meta(description="Watches followed on one stream.")] = 10_000
    members: Annotated[Count, Meta(description="Members remembered of one cluster, and clusters.")] = 64
    top_rows: Annotated[Count, Meta(description="Clients, and key prefixes, that a listener counts apart.")] = 1000
    findings: Annotated[Count, Meta(description="Findings kept; resolved and old ones go first.")] = 500
    log_buffer: Annotated[Bytes, Meta(description="Events that wait for one slow sink; routine ones go first.")] = (
        4 * MIB
    )
    history: Annotated[Bytes, Meta(description="Recent events kept for the page; floods go first.")] = 8 * MIB


class InspectionError(Exception):
    """The proxy cannot follow this connection any further."""


class LimitExceeded(InspectionError):
    def __init__(self, limit: str) -> None:
        super().__init__(f"passed the limit `{limit}`")
        self.limit = limit
