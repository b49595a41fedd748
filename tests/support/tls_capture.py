"""Recorded plaintext sent again through OpenSSL, and what explain makes of a capture of it."""

import contextlib
import ssl
from dataclasses import replace

from h2scope.explain.reading import Reading
from tests.support.recordings import Step

OTHER = {"client": "upstream", "upstream": "client"}


def contexts(certs, keylog, cipher=None, identity=None, mutual=False):
    """With a `cipher`, in OpenSSL's spelling, they speak TLS 1.2."""
    client, server = certs.client_context(identity, ["h2"]), certs.server_context(alpn=["h2"], mutual=mutual)
    client.keylog_filename = keylog
    if cipher:
        for context in (client, server):
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            context.set_ciphers(f"{cipher}:@SECLEVEL=0")
    return client, server


class TlsPair:
    """Both ends of one session. `steps` has what they put on the wire."""

    def __init__(self, client, server, first, session=None):
        self.steps = []
        self._like = first
        self._bios = {side: (ssl.MemoryBIO(), ssl.MemoryBIO()) for side in OTHER}
        self.ends = {
            "client": client.wrap_bio(*self._bios["client"], server_hostname="localhost", session=session),
            "upstream": server.wrap_bio(*self._bios["upstream"], server_side=True),
        }
        self._unfinished = ["client", "upstream"]
        while "client" in self._unfinished:
            for side in list(self._unfinished):
                self._shake_hands(side)
                if side == "client" and side not in self._unfinished:
                    break

    def _shake_hands(self, side):
        try:
            self.ends[side].do_handshake()
            self._unfinished.remove(side)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self._unfinished.clear()
        self._carry(side)

    def send(self, step):
        """As a real client does under TLS 1.3, this one can speak before the server has judged its certificate."""
        self._like = step
        if step.side in self._unfinished:
            self._shake_hands(step.side)
        with contextlib.suppress(ssl.SSLError):
            if step.data:
                self.ends[step.side].write(step.data)
        self._carry(step.side)
        if step.close:
            self.steps.append(step)

    def _carry(self, side):
        if data := self._bios[side][1].read():
            self._bios[OTHER[side]][0].write(data)
            self.steps.append(Step(self._like.time, self._like.conn, side, data, None))


def encrypted(steps, client, server):
    pairs, found = {}, []
    for step in steps:
        if step.conn not in pairs:
            pairs[step.conn] = TlsPair(client, server, step)
        pair = pairs[step.conn]
        pair.send(step)
        found += pair.steps
        pair.steps = []
    return found


def behind(prefix, steps):
    return [replace(steps[0], data=prefix + steps[0].data), *steps[1:]]


class Explained:
    def __init__(self, capture, *keylogs, **options):
        self.events = []
        reading = Reading(on_captured=self.events.append, log_calls=True, keylogs=list(map(str, keylogs)), **options)
        self.account, _ = reading.account_of([str(capture)])
        assert self.of("internal_error") == []
        self.notes = " ".join(self.account.notes)
        self.kinds = sorted(finding.kind for finding in self.account.findings)
        self.calls = sorted((call.conn, call.stream, call.method, call.status) for call in self.of("call"))
        self.frames = [(event.conn, event.event, event.from_, event.code) for event in self.of("rst_stream", "goaway")]
        self.story = (self.calls, self.frames, self.kinds)

    def of(self, *names):
        return [event for event in self.events if event.event in names]
