"""The rule language, as types. The loader, the JSON Schema and the injector all work from these."""

from typing import Annotated, Literal

from msgspec import Meta, field

from h2scope.rules.faults import control, endings, messages, pace, raw  # noqa: F401  (they fill FAULTS)
from h2scope.rules.faults.base import MESSAGE_MOMENTS, BaseFault
from h2scope.rules.forms import ClientPattern, Model, PathGlob, Positive, Probability
from h2scope.state.units import Duration

# The loader knows the systems, and so which protocols there are.
ProtocolName = Annotated[str, Meta(extra={"protocol": True})]


class Moment(Model, kw_only=True, frozen=True):
    name: str = "request"
    seconds: float = 0.0


class After(Model, kw_only=True, frozen=True):
    seconds: float = 0.0
    # What the seconds count from, if not from arming: that rule's first firing, or the first connection or call.
    rule: str | None = None
    traffic: bool = False


class RequestMatch(Model, kw_only=True, frozen=True):
    key: Annotated[list[str], Meta(description="Prefixes of the keys that the request names.")] = []
    fields: Annotated[dict[str, str], Meta(description="Values of the request's fields.")] = {}


class Match(Model, kw_only=True, frozen=True):
    method: Annotated[list[PathGlob], Meta(description="gRPC methods, as globs.")] = []
    listener: Annotated[list[str], Meta(description="Listener names, as globs.")] = []
    client: Annotated[list[ClientPattern], Meta(description="Client addresses: IPs, CIDRs or globs.")] = []
    protocol: Annotated[list[ProtocolName], Meta(description="What the client speaks.")] = []
    path: Annotated[list[PathGlob], Meta(description="URL paths without the query, as globs.")] = []
    headers: Annotated[dict[str, str], Meta(description="Request headers; values are globs.")] = {}
    key: Annotated[list[str], Meta(description="Prefixes of the keys that a message names.")] = []
    fields: Annotated[dict[str, str], Meta(description="Values of a message's fields.")] = {}
    request: Annotated[RequestMatch | None, Meta(description="What the call must have asked for earlier.")] = None

    @property
    def picks_streams(self) -> bool:
        return bool(self.method or self.path or self.headers or self.key or self.fields or self.request)

    @property
    def asks_only_for_header_names(self) -> bool:
        return all(glob == "*" for glob in self.headers.values())


# The moments that come after a call's request, and have no message of their own.
LATER_MOMENTS = ("response", "trailers", "age", "idle")


class RuleSpec(Model, kw_only=True, frozen=True):
    name: Annotated[str, Meta(description="Its name in events and metrics. Default: the file's name and a number.")] = (
        ""
    )
    match: Match = field(default_factory=Match)
    at: Annotated[Moment, Meta(description="The moment, before the thing named is passed on.")] = Moment()
    after: Annotated[After | None, Meta(description="Wait after arming, after a rule has fired or after traffic.")] = (
        None
    )
    for_: Annotated[Duration | None, Meta(description="Then stay live this long.")] = field(name="for", default=None)
    skip: Annotated[int, Meta(ge=0, description="Let this many matches pass first.")] = 0
    every: Annotated[Positive, Meta(description="Fire on every Nth match.")] = 1
    probability: Probability = 1.0
    times: Annotated[Positive | None, Meta(description="Fire at most this often.")] = None
    per: Annotated[Literal["rule", "connection", "stream"], Meta(description="What the counters count for.")] = "rule"
    dry_run: Annotated[bool, Meta(description="Only log.")] = False
    may_have_run: Annotated[bool, Meta(description="Allow refusing a call that has reached the upstream.")] = False
    optional: Annotated[bool, Meta(description="The pytest fixture lets a test pass if this never fired.")] = False
    do: Annotated[list[BaseFault], Meta(description="One fault, or a list run in order.")]

    def withholds(self, stream_id: int) -> bool:
        """At `request`: whether the call ends at the proxy, so that the upstream must never see it."""
        return next((answer for fault in self.do if (answer := fault.withholds(stream_id)) is not None), False)

    @property
    def writes(self) -> dict[str, str]:
        return {path: text for fault in self.do for path, text in fault.writes().items()}

    @property
    def reads_messages(self) -> bool:
        """Whether it looks into the message of its moment."""
        return bool(self.match.key or self.match.fields or self.writes or any(fault.method for fault in self.do))

    @property
    def needs(self) -> str:
        """The most that any part of the rule needs the proxy to read."""
        needs = {fault.needs for fault in self.do}
        if "h2" in needs or self.match.request or self.at.name in ("trailers", "client_goaway", *MESSAGE_MOMENTS):
            return "h2"
        return (
            "http"
            if "http" in needs or self.match.picks_streams or self.at.name in ("request", "response")
            else "bytes"
        )


class RuleFile(Model, kw_only=True, frozen=True):
    version: Literal[1] = 1
    seed: Annotated[int | None, Meta(description="The same seed and traffic give the same faults.")] = None
    rules: list[RuleSpec]
