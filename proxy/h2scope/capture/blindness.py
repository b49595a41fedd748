"""Why a capture does not show all of a connection, and what to tell the user of that."""

from enum import Enum

from h2scope.connection.late import joiner


class Blindness(Enum):
    """The values are the reasons in `inspection_lost` and `packets_lost`."""

    LATE_START = "the capture began in mid-connection"
    UNRECOGNISED = joiner.UNRECOGNISED
    GAP = "the capture has a gap: packets are missing"
    SNAP_LENGTH = "the capture's snap length cut a packet short"
    ONE_WAY = "the capture has only one direction"
    TLS = "it is TLS"
    # With a key log. The details follow each after a colon.
    NO_KEY = "its TLS key is missing"
    WRONG_KEY = "its TLS key is wrong"
    UNSUPPORTED_TLS = "h2scope cannot decrypt its kind of TLS"
    NO_HANDSHAKE = "the capture lacks its TLS handshake"
    OPENED_LATE = "its first TLS records could not be opened"


_AFTER_A_GAP = "Calls that were open then have no known age, and later methods and statuses may be inferred or unknown."
_ENCRYPTED = "which hides calls, resets and GOAWAYs: only the handshake and the close can be judged."
# Each follows `3 of 5 connections`, or `It`.
NOTES = {
    Blindness.LATE_START: (
        "began before the capture did, so the start is missing. HTTP/2 compresses each header against the earlier "
        "ones, so some methods are inferred, and some methods, statuses and ages are unknown. Each is marked so."
    ),
    Blindness.UNRECOGNISED: (
        "began before the capture did, and carried nothing that could be recognised as HTTP/2 or HTTP/1, so only the "
        "close is known. For a connection that is merely quiet, capture for longer."
    ),
    Blindness.GAP: (
        f"had a gap: the capture missed packets, and any resets and GOAWAYs in them. {_AFTER_A_GAP} Capture with a "
        "larger buffer (tcpdump -B 65536) and a narrower filter."
    ),
    Blindness.SNAP_LENGTH: (
        f"had packets cut by a short snap length, and any resets and GOAWAYs past a cut are lost. {_AFTER_A_GAP} "
        "Capture whole packets (tcpdump -s 0)."
    ),
    Blindness.ONE_WAY: (
        "had only one direction captured, which hides how calls ended and all that the other side sent. Filter by "
        "`port`, not by `src` or `dst`. In a pod with a sidecar, the filter must also name the sidecar's port, such "
        "as 15001; without it, calls can be counted twice and a failure put down to the wrong side."
    ),
    Blindness.TLS: (
        f"used TLS, {_ENCRYPTED} Give --keylog FILE if either end can write a key log. Otherwise capture a plaintext "
        "leg, or run h2scope inline with --listen-cert."
    ),
    Blindness.NO_KEY: (
        f"used TLS that the key log has no secret for, {_ENCRYPTED} Use a key log that one of its two ends was writing "
        "when it opened."
    ),
    Blindness.WRONG_KEY: (
        f"used TLS whose secret in the key log is wrong, {_ENCRYPTED} The key log has a line for that session, which "
        "does not open it. Check that nothing has changed or cut the file's lines."
    ),
    Blindness.UNSUPPORTED_TLS: (
        f"used a TLS version, cipher or feature that h2scope cannot decrypt, {_ENCRYPTED} h2scope opens TLS 1.2 and "
        "1.3 with AES or ChaCha20."
    ),
    Blindness.OPENED_LATE: (
        "could not be decrypted from the start, since the secret came late or the first records are missing. From "
        "there on, some methods are inferred, and some methods, statuses and ages are unknown. Each is marked so."
    ),
    Blindness.NO_HANDSHAKE: (
        "used TLS whose handshake was not captured, and no secret in the key log opened it, so only the close is "
        "known. Either the key log lacks that session, or it is not TLS 1.3 with AES-GCM, the only kind that can be "
        "opened without its handshake. A connection that opens during the capture can be read with any usual cipher."
    ),
}
