"""The key log that `run` writes."""

import logging
import os
import stat
import threading

import pytest

from h2scope.api import ConfigError, Proxy
from h2scope.events import Certificates
from h2scope.relay import secrets
from tests.support import net
from tests.support.certs import Certs
from tests.support.raw import RawServer


def ending_tls(certs):
    return {"listen_cert": certs.server.cert, "listen_key": certs.server.key}


def shake_hands(certs, proxy):
    with certs.client_context().wrap_socket(net.connect(proxy.address), server_hostname="localhost") as sock:
        return sock.version()


def test_an_old_file_is_kept_and_made_private_and_a_reload_goes_on_writing(start, keylog, tmp_path):
    certs = Certs(tmp_path / "certs")
    keylog.write_text(earlier := f"CLIENT_RANDOM {'0' * 64} {'0' * 96}")
    keylog.chmod(0o666)
    with Proxy(start(RawServer()).address, keylog=keylog, no_probe=True, **ending_tls(certs)) as proxy:
        shake_hands(certs, proxy)
        os.utime(certs.server.cert, (1, 1))
        proxy.wait_for(Certificates, action="reloaded")
        shake_hands(certs, proxy)
    lines = keylog.read_text().splitlines()
    assert lines[0] == earlier and sum(line.startswith("SERVER_TRAFFIC_SECRET_0") for line in lines) == 2
    assert stat.S_IMODE(keylog.stat().st_mode) == 0o600


@pytest.mark.parametrize("trouble", ["full", "hung"])
def test_a_bad_disk_stops_no_handshake(start, certs, keylog, monkeypatch, caplog, trouble):
    write, mended = os.write, threading.Event()

    def bad_write(descriptor, data):
        if b"_SECRET" in data and not mended.is_set():
            if trouble == "full":
                raise OSError(28, "No space left on device")
            mended.wait(60)
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", bad_write)
    monkeypatch.setattr(secrets, "_MOST_WAITING", 2000)
    with Proxy(start(RawServer()).address, keylog=keylog, no_probe=True, **ending_tls(certs)) as proxy:
        # More than a pipe holds.
        assert {shake_hands(certs, proxy) for _ in range(90)} == {"TLSv1.3"}
        mended.set()
    warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 2 and ("No space left" if trouble == "full" else "does not keep up") in warnings[1]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path, other: path.symlink_to(other), "symbolic link"),
        (lambda path, other: path.hardlink_to(other), "with no other name"),
        (lambda path, other: os.mkfifo(path), "must be a plain file"),
        (lambda path, other: path.mkdir(), "Is a directory"),
        (lambda path, other: path.write_text("listen: 1\n"), "is not a key log"),
    ],
)
def test_only_a_key_log_of_ones_own_is_written_to(certs, keylog, tmp_path, make, words):
    (other := tmp_path / "other").touch()
    make(keylog, other)
    modes = keylog.stat().st_mode, other.stat().st_mode
    with pytest.raises(ConfigError, match=words):
        Proxy(net.free_address(), keylog=keylog, **ending_tls(certs)).start()
    assert (keylog.stat().st_mode, other.stat().st_mode) == modes


def test_a_key_log_without_tls_to_end_is_refused(keylog):
    with pytest.raises(ConfigError, match="it ends none here"):
        Proxy(net.free_address(), keylog=keylog)
    assert not keylog.exists()
