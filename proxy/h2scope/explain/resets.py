"""The call that a reset ended, for a log that has lost the `call` event which follows it."""

from msgspec.structs import replace

from h2scope import events
from h2scope.events import Call, RstStream
from h2scope.explain.wording import short
from h2scope.outputs.facets import ends_a_call
from h2scope.wire import codes
from h2scope.wire.codes import UNKNOWN_METHOD


def ends_a_known_call(reset: RstStream) -> bool:
    """One that a capture joined late is known, though it has no age."""
    return ends_a_call(replace(reset, age_s=0.0) if reset.joined_late else reset)


def call_ended_by(reset: RstStream) -> Call:
    unknown = events.Traffic(bytes=0, messages=0, silence_s=0.0)
    return Call(
        listener=reset.listener,
        conn=reset.conn,
        stream=reset.stream,
        method=short(reset.method or UNKNOWN_METHOD * reset.joined_late),
        status=codes.status_name(codes.status_of_reset(reset.code_value)),
        message="",
        started="",
        duration_s=reset.age_s or 0.0,
        ended="rst_stream",
        from_=reset.from_,
        routine=reset.routine,
        request=reset.request or unknown,
        response=reset.response or unknown,
        request_open=bool(reset.request_open),
        response_started=bool(reset.response_started),
        code=reset.code,
        code_value=reset.code_value,
        server=reset.server and short(reset.server),
        rule=reset.rule and short(reset.rule),
        user_agent=reset.user_agent and short(reset.user_agent),
        method_inferred=reset.method_inferred,
        joined_late=reset.joined_late,
    )
