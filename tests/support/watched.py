"""A running proxy whose findings a test waits for."""

import grpc
import pytest

from h2scope import events
from h2scope.api import Proxy
from tests.support.waiting import wait_until


class Watched(Proxy):
    def expect(self, kind, *phrases, beside=(), **fields):
        """The finding of this kind, once it has these fields and phrases. No other kind may have appeared."""

        def matching():
            candidates = [found for found in self.findings() if found.kind == kind]
            candidates = [found for found in candidates if all(phrase in text_of(found) for phrase in phrases)]
            return [found for found in candidates if all(getattr(found, name) == fields[name] for name in fields)]

        finding = wait_until(matching, 30, lambda: f"{kind} {phrases} {fields} in\n{self.log()[-5000:]}")[0]
        assert {other.kind for other in self.findings()} <= {kind, "not-inspected", *beside}, self.findings()
        assert not self.events("internal_error")
        assert all(map(weighs_rivals, self.events("finding"))), self.events("finding")
        return finding

    def alarms(self):
        assert not self.events("internal_error")
        return [finding for finding in self.events("finding") if finding.severity != "info"]

    def log(self):
        return b"\n".join(map(events.encode, self.events())).decode()

    def wait_idle(self):
        """Until every connection so far has closed, and so has been judged."""
        wait_until(lambda: len(self.events("connection_open")) == len(self.events("connection_close")))


def weighs_rivals(finding):
    """What is only possible has candidates, and nothing else has."""
    return len(finding.candidates) > 1 if finding.confidence == "possible" else not finding.candidates


def text_of(finding):
    candidates = [f"{one.summary} {one.check}" for one in finding.candidates]
    return "\n".join([finding.summary, *finding.evidence, *candidates, finding.advice])


def fails(action, *args, **options):
    """The error of a call, or of a stream that is read to its end."""
    with pytest.raises(grpc.RpcError) as caught:
        list(action(*args, **options))
    return caught.value


def ends_tls(identity):
    return {"listen_cert": identity.cert, "listen_key": identity.key}
