"""What only the openssl program can be made to do: every TLS 1.3 cipher, padding, retries, KeyUpdate and early data."""

import contextlib
import os
import select
import socket
import subprocess
import threading

import pytest

from tests.support import net, programs
from tests.support.pcap import segments
from tests.support.raw import RawServer
from tests.support.recordings import Step
from tests.support.tls_capture import OTHER
from tests.support.waiting import wait_until

SUITES = ["AES_128_GCM_SHA256", "CHACHA20_POLY1305_SHA256", "AES_128_CCM_SHA256", "AES_128_CCM_8_SHA256"]


def request(number):
    return b"GET /%d HTTP/1.1\r\nHost: a\r\n\r\n" % number


class OpenSsl(contextlib.AbstractContextManager):
    def __init__(self, *args):
        command = [programs.find("openssl"), *map(str, args)]
        self.popen = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.heard = b""

    def __exit__(self, *exc_info):
        with self.popen:
            self.popen.kill()

    def type(self, text):
        self.popen.stdin.write(text)

    def expect(self, text):
        while text not in self.heard:
            assert select.select([self.popen.stdout], [], [], 30)[0], self.heard
            more = os.read(self.popen.stdout.fileno(), 65_536)
            assert more, self.heard
            self.heard += more
        self.heard = self.heard.partition(text)[2]


class Talk:
    """s_client and s_server, with a relay between them that notes what they send."""

    def __init__(self, start, certs, keylog, *flags):
        self._start, self._keylog, self._address = start, keylog, net.free_address()
        self.server = start(OpenSsl("s_server", "-accept", self._address, "-cert", certs.server.bundle, *flags))
        self.server.expect(b"ACCEPT")

    def connect(self, *flags):
        door, self.steps = self._start(RawServer()), []
        self.client = self._start(OpenSsl("s_client", "-connect", door.address, "-keylogfile", self._keylog, *flags))
        ends = {"client": door.accept(), "upstream": self._start(net.connect(self._address))}
        self._relay = threading.Thread(target=self._carry, args=(ends,), daemon=True)
        self._relay.start()

    def _carry(self, ends):
        with contextlib.suppress(OSError, ValueError):
            while ready := select.select(ends.values(), [], [], 30)[0]:
                side = "client" if ends["client"] in ready else "upstream"
                if not (data := ends[side].recv(65_536)):
                    return ends[OTHER[side]].shutdown(socket.SHUT_RDWR)
                self.steps.append(Step(1 + len(self.steps) / 1000, 1, side, data, None))
                ends[OTHER[side]].sendall(data)

    def call(self, number, is_sent=False):
        if not is_sent:
            self.client.type(request(number))
        self.server.expect(request(number))
        self.server.type(answer := b"HTTP/1.1 %d X\r\nContent-Length: 0\r\n\r\n" % (200 + number))
        self.client.expect(answer)

    def end(self):
        self.client.popen.stdin.close()
        self._relay.join(30)
        return segments([*self.steps, *(Step(2, 1, side, b"", "fin") for side in OTHER)])


def statuses(explained):
    return [call.http_status for call in explained.of("call")]


@pytest.mark.parametrize("suite", SUITES)
def test_a_retried_padded_session_that_updates_its_keys(start, certs, keylog, explain, suite):
    both = ["-ciphersuites", f"TLS_{suite}", "-record_padding", 200, "-cipher", "ALL:@SECLEVEL=0"]
    talk = Talk(start, certs, keylog, "-groups", "P-256", *both)
    talk.connect("-groups", "P-521:P-256", *both)
    for number in range(4):
        talk.call(number)
        talk.client.type(b"K\n")
        talk.client.expect(b"KEYUPDATE")
    tcp = talk.end()
    assert bytes.fromhex("cf21ad74e59a6111") in talk.steps[1].data, "no HelloRetryRequest"
    opened = explain(tcp, keylog)
    assert statuses(opened) == [200, 201, 202, 203] and opened.of("connection_close")[0].tls.cipher == f"TLS_{suite}"
    assert opened.account.notes == []
    # These two packets hold a KeyUpdate.
    sent = [one for one in tcp if one.data and one.side == "client"]
    assert statuses(explain([one for one in tcp if one not in sent[-5:-3]], keylog))[-1] == 203


@pytest.mark.parametrize(("accepted", "logged"), [(True, True), (True, False), (False, True), (False, False)])
def test_early_data_counts_only_if_it_is_accepted(start, certs, keylog, explain, tmp_path, accepted, logged):
    session, early = tmp_path / "session", tmp_path / "early"
    early.write_bytes(request(1))
    talk = Talk(start, certs, keylog, "-early_data")
    talk.connect("-sess_out", session)
    talk.call(0)
    wait_until(session.exists)
    talk.end()
    if not accepted:
        talk = Talk(start, certs, keylog, "-early_data")
    talk.connect("-sess_in", session, "-early_data", early)
    talk.client.expect(b"Early data was accepted" if accepted else b"Early data was rejected")
    if accepted:
        talk.call(1, is_sent=True)
    talk.call(2)
    tcp = talk.end()
    if not logged:
        keylog.write_text("".join(line for line in keylog.read_text().splitlines(True) if "EARLY" not in line))
    opened = explain(tcp, keylog)
    assert statuses(opened) == [201, 202][not accepted :]
    assert (opened.of("call")[-2 if accepted else -1].method == "unknown") == (accepted and not logged)


def test_a_renegotiation_is_named(start, certs, keylog, explain):
    talk = Talk(start, certs, keylog, "-tls1_2", "-client_renegotiation")
    talk.connect()
    talk.call(0)
    talk.client.type(b"R\n")
    talk.client.expect(b"RENEGOTIATING")
    talk.call(1)
    opened = explain(talk.end(), keylog)
    assert statuses(opened) == [200] and "renegotiated" in opened.of("inspection_lost")[0].reason
