"""Events and logs with only the fields that a test cares about."""

from h2scope import events
from h2scope.events import Traffic

START = 1_800_000_000.0
WATCH = "/etcdserverpb.Watch/Watch"
RANGE = "/etcdserverpb.KV/Range"


def load_row(host, calls, answered, **fields):
    """A client's."""
    usual = {"errors": 0, "time_s": min(calls, 10**9) / 100, "watches": 0, "watches_opened": 0}
    sizes = {"bytes": 10 * calls + answered, "request_bytes": 10 * calls, "response_bytes": answered}
    return events.LoadRow(name=host, host=host, calls=calls, **sizes, **usual | fields)


class Log:
    """One proxy's log. Times are seconds from START, and `skew` is how far ahead this proxy's clock runs."""

    def __init__(self, name="front", *, upstream=None, skew=0.0, log_calls=False, ready=True):
        self.name, self.skew, self.log_calls = name, skew, log_calls
        self.upstream = upstream or f"behind-{name}:2379"
        self.events = []
        # Of the events that are added from now on.
        self.listener = "main"
        self._stream = -1
        if ready:
            self.ready(0)

    def add(self, at, event, conn=None):
        event.v, event.time, event.proxy = 1, events.timestamp(START + self.skew + at), self.name
        if conn is not None:
            event.listener, event.conn = self.listener, conn
        self.events.append(event)
        return event

    def ready(self, at):
        listener = events.ListenerInfo(name="main", listen="127.0.0.1:12379", upstream=self.upstream)
        return self.add(at, events.Ready(listeners=[listener], admin=None, log_calls=self.log_calls))

    def stopped(self, at):
        counts = "connections calls failed_calls resets routine_resets goaways routine_goaways faults"
        return self.add(at, events.Stopped(uptime_s=at, findings=[], **dict.fromkeys(counts.split(), 0)))

    def opened(self, at, conn=1):
        return self.add(at, events.ConnectionOpen(client="10.0.0.9:40000", upstream=self.upstream), conn)

    def closed(self, at, by="client", conn=1, **fields):
        usual = {
            "client": "10.0.0.9:40000", "upstream": self.upstream, "how": "fin", "protocol": "h2",
            "inspection": "full", "routine": by == "client", "age_s": 1.0, "silence_s": 0.0, "client_bytes": 1,
            "upstream_bytes": 1, "calls": 0, "streams_cut": [], "streams_cut_count": 0,
        }  # fmt: skip
        return self.add(at, events.ConnectionClose(from_=by, **usual | fields), conn)

    def goaway(self, at, by="upstream", conn=1, **fields):
        usual = {
            "code": "NO_ERROR", "code_value": 0, "last_stream": 1, "debug": "", "routine": True, "open_streams": [],
            "open_count": 0, "refused_streams": [], "refused_count": 0,
        }  # fmt: skip
        return self.add(at, events.Goaway(from_=by, **usual | fields), conn)

    def call(self, start, end, method=WATCH, ended="trailers", by="upstream", sizes=(20, 30), conn=1, **fields):
        self._stream += 2
        well = ended == "trailers" and "status" not in fields
        usual = {
            "stream": self._stream, "status": "OK" if well else "UNAVAILABLE", "message": "",
            "started": events.timestamp(START + self.skew + start), "duration_s": round(end - start, 6),
            "routine": well, "request_open": False, "response_started": sizes[1] > 0,
            "request": Traffic(bytes=sizes[0], messages=1, silence_s=end - start),
            "response": Traffic(bytes=sizes[1], messages=int(sizes[1] > 0), silence_s=end - start),
        }  # fmt: skip
        return self.add(end, events.Call(method=method, ended=ended, from_=by, **usual | fields), conn)

    def reset(self, start, end, code="INTERNAL_ERROR", by="upstream", method=WATCH, routine=False, **fields):
        """An `rst_stream` event and the `call` that it ends."""
        value = {"NO_ERROR": 0, "INTERNAL_ERROR": 2, "STREAM_CLOSED": 5, "CANCEL": 8}[code]
        shared = {"code": code, "code_value": value, "routine": routine, "rule": fields.pop("rule", None)}
        frame = events.RstStream(from_=by, stream=self._stream + 2, method=method, age_s=end - start, **shared)
        self.add(end, frame, fields.get("conn", 1))
        return self.call(start, end, method, "rst_stream", by, **shared, **fields)

    def finding(self, at, id, kind, severity="error", **fields):
        usual = {
            "confidence": "likely", "summary": f"About {kind}.", "evidence": ["Seen."], "advice": "Fix it.", "count": 1,
            "state": "open", "caused_by": None, "injected": False,
        }  # fmt: skip
        finding = self.add(at, events.Finding(id=id, kind=kind, severity=severity, **usual | fields))
        finding.listener = self.listener
        return finding

    def load(self, since, at, clients, prefix=None):
        """All of it is Ranges, of one prefix if any."""
        names = ("calls", "errors", "bytes", "request_bytes", "response_bytes", "watches", "watches_opened")
        sums = {name: sum(getattr(row, name) for row in clients) for name in names}
        methods, prefixes = (
            name and events.LoadTable(rows=[events.LoadRow(name=name, time_s=0.0, **sums)]) for name in (RANGE, prefix)
        )
        since, clients = events.timestamp(START + self.skew + since), events.LoadTable(rows=clients)
        return self.add(
            at, events.Load(listener=self.listener, since=since, clients=clients, methods=methods, prefixes=prefixes)
        )

    def lines(self):
        return [events.encode(event) + b"\n" for event in sorted(self.events, key=lambda event: event.time)]

    def write(self, path):
        path.write_bytes(b"".join(self.lines()))
        return str(path)
