"""Compares the method that a client wanted with those that the port is known to serve."""

from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches

from h2scope.diagnosis.calls.failing import UNIMPLEMENTED
from h2scope.diagnosis.cause import Cause, Verdict, rival, sentence
from h2scope.diagnosis.facts import ProbeFacts
from h2scope.state.observations import Failed

_BUILT_IN = ("grpc.health.", "grpc.reflection.", "grpc.channelz.")
_MOST_LISTED = 5

# fmt: off
OTHER_PACKAGE = Cause("proto-package-differs", UNIMPLEMENTED,
    "Give the client's .proto the same `package` and service name as the server's, and generate its code again.",
    check="compare the `package` lines of the two .proto files; with reflection on, `h2scope probe` lists the names")
OTHER_VERSION = Cause("method-missing", UNIMPLEMENTED,
    "The client was built from another version of the .proto than the server, or the server leaves this method "
    "without a handler. Deploy matching versions, and check the handler's name.",
    check="compare the versions of the client's and the server's .proto")
OTHER_SERVER = Cause("service-missing", UNIMPLEMENTED,
    "Dial the port that serves it, or register that service on this server. Behind a proxy, check where its route "
    "leads.", check="check the port, any proxy's routes, and that the server registers the service before it starts")
AT_TIMES = Cause("method-served-at-times", UNIMPLEMENTED,
    "The client's names are right. Find out which servers answer at this address, and which version each one runs.")
# fmt: on


def served_only_at_times(verdict: Verdict) -> Verdict:
    """For a method that has succeeded on the same port, which speaks against any mistake in the client's names."""
    candidates = [
        rival("only-some-connections", "two unlike servers answer at this address",
            "see whether a second process has the port (`ss -ltnp`), or a balancer has unlike servers"),
        OTHER_VERSION.as_rival("the server has been replaced by a version without this method"),
        rival("handler-declines", "the handler gives this status to some requests", "read the server's log"),
    ]  # fmt: skip
    summary = sentence(f"{verdict.summary.removesuffix('.')}, although that method has succeeded here")
    return replace(verdict, cause=AT_TIMES, summary=summary, confidence="possible", candidates=candidates)


def what_is_served(verdict: Verdict, call: Failed, facts: ProbeFacts | None) -> Verdict:
    service, _, method = call.method.strip("/").rpartition("/")
    reflected = facts.services if facts else None
    methods = {*call.link.listener.successes.by_route, *(facts.methods if facts else ())}
    services = {name.strip("/").rpartition("/")[0] for name in methods} | set(reflected or ())
    source = "reflection lists" if reflected is not None else "calls have succeeded to"
    summary, short_name = verdict.summary.removesuffix("."), service.rpartition(".")[2].lower()

    def found(cause: Cause, meaning: str, served: Collection[str]) -> Verdict:
        evidence = [f"{source} {', '.join(sorted(served)[:_MOST_LISTED])}", *verdict.evidence]
        severity = verdict.severity if service.startswith(_BUILT_IN) else "warning"
        words = sentence(f"{summary}: {meaning}")
        return replace(verdict, cause=cause, summary=words, evidence=evidence, confidence="likely", severity=severity)

    if service in services:
        siblings = [name for name in methods if name.startswith(f"/{service}/")]
        if call.method in siblings:
            return found(OTHER_VERSION, "the method is declared there, but this call found no handler", siblings)
        names = {name.rpartition("/")[2].lower(): name.rpartition("/")[2] for name in siblings}
        near = [names[name] for name in get_close_matches(method.lower(), names, 1, 0.8)]
        meaning = f"it serves {service}, but not {method}" + (f"; it has {near[0]}" if near else "")
        return found(OTHER_VERSION, meaning, siblings or [service])
    if twins := sorted(name for name in services if name.rpartition(".")[2].lower() == short_name):
        meaning = f"the client calls {service}, and the server has {twins[0]}, so their .proto packages differ"
        return found(OTHER_PACKAGE, meaning, twins)
    if reflected is not None:
        own = [name for name in reflected if not name.startswith(_BUILT_IN)]
        return found(OTHER_SERVER, f"it does not serve {service}", own or reflected or ["nothing"])
    candidates = [
        OTHER_PACKAGE.as_rival(f"the server's .proto has another package, so its service is not called {service}"),
        OTHER_SERVER.as_rival(f"this server does not serve {service} at all"),
        OTHER_VERSION.as_rival(f"the server's version of the service has no {method}"),
    ]
    if "." not in service:
        summary += ": the client's .proto has no package, and the server's may have one"
        return replace(verdict, cause=OTHER_PACKAGE, summary=sentence(summary), candidates=candidates)
    return replace(verdict, candidates=candidates)
