"""Whether a file that was named as a key log is one."""

import re

from h2scope.config.errors import ConfigError

# Also the kinds of line that h2scope has no use for.
_ANY_LINE = re.compile(rb"(?im)^(?:\xef\xbb\xbf)?[ \t]*(RSA|\w*CLIENT_RANDOM|\w+_SECRET\w*|ECH_CONFIG)[ \t]")
_COMMENT = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[ \t]*(#.*)?")


def check_key_log(path: str, head: bytes) -> None:
    """One that has no line yet passes. The error quotes nothing of the file."""
    if _ANY_LINE.search(head) or not _COMMENT.sub(b"", head).strip():
        return
    if b"-----BEGIN" in head:
        what = "is a PEM key or certificate, not a key log"
    elif head.startswith((b"\xff\xfe", b"\xfe\xff")):
        what = "is in UTF-16"
    else:
        what = "is not a key log"
    raise ConfigError(
        f"--keylog {path} {what}; a key log has plain lines that begin like CLIENT_RANDOM or CLIENT_TRAFFIC_SECRET_0"
    )
