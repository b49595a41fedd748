"""One call as the account names it: its client, and the ids by which other logs know it."""

import msgspec

from h2scope.explain.calls import CallTable, SeenCall
from h2scope.state.callers import Caller


class NamedCall(msgspec.Struct, kw_only=True, omit_defaults=True):
    conn: int
    stream: int
    # Its address has no port.
    client: str = ""
    client_subject: str = ""
    user_agent: str = ""
    trace_id: str = ""
    request_id: str = ""

    def __str__(self) -> str:
        facts = {
            "connection": str(self.conn),
            "stream": str(self.stream),
            "client": str(Caller(self.client_subject, self.client, self.user_agent)),
            "trace id": self.trace_id,
            "x-request-id": self.request_id,
        }
        return ", ".join(f"{name} {value}" for name, value in facts.items() if value)


def named(table: CallTable, call: SeenCall) -> NamedCall:
    subject, host, agent = table.callers[call.caller]
    return NamedCall(
        conn=call.conn,
        stream=call.stream,
        client=host,
        client_subject=subject,
        user_agent=agent,
        trace_id=call.trace_id,
        request_id=call.request_id,
    )
