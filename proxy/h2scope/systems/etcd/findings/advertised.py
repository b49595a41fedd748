"""Members that advertise an address at which their clients cannot reach them."""

from collections.abc import Iterator, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from h2scope.diagnosis.cause import Kind, Verdict, rival
from h2scope.diagnosis.detector import Desk, Detector, sees
from h2scope.state.observations import Closed, Succeeded
from h2scope.state.recent import Recent

_HABIT = 2
_MOST_LISTED = 4

# fmt: off
ADVERTISED = Kind("etcd-advertised-address", "warning",
    "etcd's member list names an address that is not the one at which it was reached. It is `info` if that address "
    "means something only on the member's own machine, or if clients keep fetching the list and leaving. With both it "
    "is a `warning`.",
    "A client that syncs its endpoints goes on to dial the listed address. Set --advertise-client-urls to one that "
    "clients can reach, or turn that syncing off in the client (etcdctl v2: --no-sync).", confidence="possible",
    rivals=[
        rival("etcd-advertised-address", "clients dial the listed address, and cannot reach it",
            "look for that address in the client's error, or run `h2scope probe --cluster` on the client's machine"),
        rival("list-only-read", "the clients only wanted the list, or the address works for them",
            "see whether they report any error")])
# fmt: on


def judge_addresses(urls: Sequence[str], reached_at: str, left: int = 0) -> list[Verdict]:
    """`left` is how many connections have fetched the list and made no other call."""
    host, listed = _host_of(f"//{reached_at}"), ", ".join(urls[:_MOST_LISTED])
    if not urls or reached_at.startswith("unix:") or any(_host_of(url) == host for url in urls):
        return []
    is_local = all(_is_local(_host_of(url)) for url in urls)
    if not is_local and left < _HABIT:
        return []
    summary = f"etcd is reached at {reached_at}, but advertises {listed} to its clients"
    evidence = ["that address leads to the member only from its own machine, if at all"] * is_local
    if left >= _HABIT:
        summary += ", which fetch the member list and leave"
        evidence.append(f"{left} connections made no other call")
    return [ADVERTISED.seen(summary, evidence, severity=None if is_local and left >= _HABIT else "info")]


class Advertised(Detector):
    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        # By connection, the list that its first call fetched.
        self._fetched: Recent[Sequence[str]] = Recent(desk.limits.findings)
        self._left: dict[str, int] = {}

    @sees(Succeeded)
    def fetched(self, call: Succeeded) -> Iterator[Verdict]:
        urls = call.detail.get("client_urls")
        # A list that leads back to the proxy is as it should be.
        if urls and not any(url.endswith(f"//{own.listen}") for url in urls for own in self.desk.listeners.values()):
            self._fetched.set(call.link.id, urls)
            yield from judge_addresses(urls, call.link.listener.upstream)

    @sees(Closed)
    def left(self, seen: Closed) -> Iterator[Verdict]:
        link, listener = seen.link, seen.link.listener
        if (urls := self._fetched.get(link.id)) and link.closed_by == "client":
            left = self._left[listener.name] = (self._left.get(listener.name, 0) + 1) * (link.calls == 1)
            if left >= _HABIT:
                yield from judge_addresses(urls, listener.upstream, left)


def _host_of(url: str) -> str:
    try:
        host = urlsplit(url).hostname or ""
    except ValueError:
        return ""
    return "127.0.0.1" if host in ("localhost", "::1") else host


def _is_local(host: str) -> bool:
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return False
