"""Who may ask what. The API can break production, and any web page can make a browser call a loopback port."""

import hmac
import ipaddress
import re

from h2scope.admin.messages import Refused, Request

OPEN_PATHS = ("/metrics", "/healthz")
CHALLENGE = {"www-authenticate": 'Bearer realm="h2scope"'}

_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]+)?")


def check_site(request: Request, loopback: bool) -> None:
    """Refuses what a page on another origin asked for."""
    host = request.headers.get("host")
    # A stranger's name can be pointed at 127.0.0.1. Beyond loopback any name may be ours, and the token decides.
    if loopback and host is not None and not _cannot_be_rebound(host):
        raise Refused(403, f"the Host {host[:80]!r} is not this admin port; call it as localhost or by its IP address")
    origin = request.headers.get("origin")
    foreign = origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower())
    # Images and scripts are fetched without an Origin. A link to the page, such as an alert's, is fine.
    elsewhere = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    followed_link = request.path == "/" and request.headers.get("sec-fetch-dest") == "document"
    if foreign or (elsewhere and not followed_link):
        raise Refused(403, "a page on another origin may not use this admin port")


def check_token(request: Request, token: str | None, loopback: bool) -> None:
    # A token read from a file or a Secret often ends in a newline, which no header can carry.
    token = (token or "").strip()
    if request.path in OPEN_PATHS or (loopback and not token):
        return
    if not token:
        raise Refused(
            403,
            "this admin port is not on loopback, so it serves only /metrics and /healthz until h2scope is started "
            "with --admin-token or H2SCOPE_ADMIN_TOKEN",
        )
    scheme, _, offered = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Refused(401, "this admin port needs its token: send `Authorization: Bearer TOKEN`", CHALLENGE)
    if not hmac.compare_digest(offered.strip().encode("latin-1"), token.encode(errors="surrogateescape")):
        raise Refused(401, "that is not this admin port's token", CHALLENGE)


def _cannot_be_rebound(host: str) -> bool:
    match = _HOST.fullmatch(host)
    if match is None:
        return False
    name = (match[1] or match[2]).lower().removesuffix(".")
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
