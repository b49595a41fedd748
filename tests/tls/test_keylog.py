import os

import pytest

from h2scope.capture.tls import keylog
from h2scope.capture.tls.keylog import MASTER, KeyLog
from h2scope.config.errors import ConfigError


def random_of(number):
    return number.to_bytes(32, "big")


def secret_of(number):
    return bytes([0xAB]) * 44 + number.to_bytes(4, "big")


def line(number):
    return f"CLIENT_RANDOM {random_of(number).hex()} {secret_of(number).hex()}\n".encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys"


@pytest.mark.parametrize(
    "text",
    [
        line(1).upper(),
        line(1).rstrip(),
        b"\xef\xbb\xbf" + line(1),
        b"# a comment\r\n\r\n" + line(1).replace(b"\n", b"\r\n"),
        (line(2) + line(1)).replace(b"\n", b"\r"),
        b"RSA 0011223344556677 00\nCLIENT_RANDOM cut\n" + line(1),
    ],
)
def test_every_spelling_is_read(path, text):
    path.write_bytes(text)
    assert KeyLog([str(path)]).secret(random_of(1), MASTER) == secret_of(1)


def test_a_file_is_followed_as_it_grows_and_when_it_is_rewritten(path):
    path.write_bytes(b"# nothing yet\n")
    keys = KeyLog([str(path)])
    for piece in (line(1)[:50], line(1)[50:143], line(1)[143:]):
        assert keys.secret(random_of(9), MASTER) is None
        with path.open("ab") as file:
            file.write(piece)
    assert keys.secret(random_of(1), MASTER) == secret_of(1)
    path.unlink()
    assert keys.secret(random_of(2), MASTER) is None
    path.write_bytes(line(2) + line(3) + line(4))
    assert [keys.secret(random_of(n), MASTER) for n in (1, 2, 4)] == [secret_of(n) for n in (1, 2, 4)]


def test_a_pipe_is_followed(monkeypatch):
    monkeypatch.setattr(keylog, "_PIPE_PATIENCE", 0.01)
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(line(1))
        keys = KeyLog([f"/dev/fd/{reader}"])
        pipe.write(line(2))
        assert [keys.secret(random_of(n), MASTER) for n in (1, 2, 3)] == [secret_of(1), secret_of(2), None]


def test_only_the_newest_sessions_are_kept(monkeypatch):
    monkeypatch.setattr(keylog, "MOST_SESSIONS", 100)
    keys = KeyLog()
    keys.add(b"".join(map(line, range(1000))))
    assert len(list(keys.newest_first(MASTER))) == 1000 - keys.forgotten <= 100
    assert keys.secret(random_of(999), MASTER) == secret_of(999)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"-----BEGIN PRIVATE KEY-----\nhunter2\n", "is a PEM key"),
        (b"\xd4\xc3\xb2\xa1\0\0hunter2", "is not a key log"),
        (line(1).decode().encode("utf-16"), "UTF-16"),
        (None, "No such file"),
    ],
)
def test_another_kind_of_file_is_named_and_not_quoted(path, text, words):
    if text:
        path.write_bytes(text)
    with pytest.raises(ConfigError, match=words) as raised:
        KeyLog([str(path)])
    assert "hunter2" not in str(raised.value)
