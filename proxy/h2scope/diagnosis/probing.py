"""The causes that only a probe shows, and the rule that none of its failed steps goes without a finding."""

from collections.abc import Iterator, Sequence

from h2scope.diagnosis import reaching
from h2scope.diagnosis.cause import Cause, Kind, Verdict, rival
from h2scope.diagnosis.checklist import member_step
from h2scope.diagnosis.facts import ProbeFacts

_MOST_LINES = 9

# fmt: off
NOT_SERVING = Kind("not-serving", "error",
    "A probe's call to `grpc.health.v1.Health/Check` was answered with NOT_SERVING or UNAVAILABLE.",
    "Balancers, readiness checks and clients that follow this answer send it no work. The server sets it itself, "
    "usually while it starts or drains, or while something that it needs is down. Its log says which.",
    confidence="certain")
UNAVAILABLE = Cause("health-unavailable", NOT_SERVING,
    "Read the text of the status, and probe the server's own port if a proxy is in front of it.", confidence="possible",
    rivals=[
        rival(reaching.BACKEND_DOWN, "a proxy answered, and cannot reach the server behind it",
            "probe that server's own port"),
        rival("health-unavailable", "the server itself is starting, stopping or shedding load",
            "probe again, and read its log")])
LOGIN_REFUSED = Kind("probe-login-refused", "error",
    "The server refused the login that `h2scope probe` was given. It is a `warning` if it only lacks a permission.",
    "Check that the token is current, and that it was issued for this server.", confidence="certain")
DROPS_REQUESTS = Cause("requests-dropped", reaching.NOT_GRPC,
    "Look for a rule that drops requests, often in the default site for names that the server does not know "
    "({drop-rule}). If there is one, dial the name of the site that you want.", confidence="possible",
    rivals=[
        rival("requests-dropped", "a rule drops requests for this name, path or client",
            "probe it by the name that its clients use, and read its access log"),
        rival("handler-fails", "the code that handles the request fails before it answers", "read its error log")])
STEP_FAILED = Kind("probe-step-failed", "error",
    "A step of `h2scope probe` failed, and no other finding accounts for it. For another member it is a `warning`.",
    "Probe again. If the step still fails, look in the server's log for the user agent h2scope-probe, or for the time "
    "of the probe.", confidence="possible",
    rivals=[
        rival("passing-trouble", "it was a passing state, such as a restart or an election", "probe again"),
        rival("hop-in-the-way", "a proxy or a firewall on the way does not let this request through",
            "probe the server's own port from its own machine"),
        rival("probe-step-failed", "the server itself fails this request", "read its log")])
# fmt: on


def unaccounted(facts: ProbeFacts, verdicts: Sequence[Verdict]) -> Iterator[Verdict]:
    """An error stands for every failure. A lesser finding accounts for a step that it quotes, or a member it names."""
    if any((verdict.severity or verdict.kind.usual_severity) == "error" for verdict in verdicts):
        return
    said = "\n".join(line for verdict in verdicts for line in (verdict.summary, *verdict.evidence))
    if failed := [step for step in facts.steps if not step.ok and step.detail not in said]:
        summary = f"{facts.target} failed the probe at {', '.join(step.step for step in failed)}; the cause is open"
        yield STEP_FAILED.seen(summary, [f"{step.step}: {step.detail}" for step in failed])
    members = facts.survey.members if facts.survey and facts.whole_cluster else ()
    checks = [member_step(facts, member) for member in members if f"({member.id:x})" not in said]
    if lines := [f"{check.step}: {check.detail}" for check in checks if not check.ok]:
        summary = "a listed member failed the probe; the cause is open"
        yield STEP_FAILED.seen(summary, lines[:_MOST_LINES], severity="warning", key="members")
