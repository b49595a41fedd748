"""Which faults to try on a command, the most telling first.

One reset breaks hardly any client. What does is a second reset just after the resume, a clean end of a stream, a short
refusal, and a lost answer to a write.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from h2scope.explore.experiments import (
    BLACK_HOLE,
    CLEAN_END,
    CUT,
    DRAIN,
    HTTP_503,
    LONGEST_DEADLINE,
    RESET,
    STALL,
    UNAVAILABLE,
    Blow,
    Experiment,
    Harm,
)
from h2scope.explore.profile import MethodUse, Profile

_REFUSAL = 1.5
# Of one method's lasting streams, of its kinds of request, and of the connections.
_MOST_ALIKE = 3

# How early it is tried, from 0 to 3; its name; when it is due; and its blows.
_Idea = tuple[int, str, float, Sequence[Blow]]


def plan(profile: Profile) -> list[Experiment]:
    found: list[tuple[int, int, Experiment]] = []
    groups = [("", _on_connections(profile))]
    for habit in profile.habits.values():
        grpc = all(span.grpc for span in (*habit.streams, *habit.calls))
        if habit.streams and grpc:
            groups.append((habit.method, _on_streams(habit, profile)))
        elif habit.calls and grpc:
            groups.append((habit.method, _on_calls(habit, profile)))
    groups.append(("", _on_plain_http(profile)))
    for method, ideas in groups:
        for turn, (tier, name, due, blows) in enumerate(ideas):
            found.append((tier, turn, Experiment(tuple(blows), f"{method} {name}", method, due)))
    # The methods take turns, so that a small budget reaches each of them.
    ordered = dict.fromkeys(experiment for _, _, experiment in sorted(found, key=lambda entry: entry[:2]))
    return [replace(experiment, rank=rank) for rank, experiment in enumerate(ordered)]


def _refusal(profile: Profile, of_renewals: bool) -> float:
    """Short enough that the command outlives it, and that a client which backs off still saves its lease."""
    longest = min(_REFUSAL, profile.ttls[0] / 4) if of_renewals and profile.ttls else _REFUSAL
    return min(longest, max(0.5, round(profile.duration / 2, 1))) if profile.ends else longest


def _age(profile: Profile, started: float, life: float) -> float:
    """Once start-up has settled, and early enough to see what follows."""
    return max(0.05, round(min(max(profile.settled - started, 0.0) + 0.7, life / 4) * 20) / 20)


def _on_streams(habit: MethodUse, profile: Profile) -> Iterator[_Idea]:
    method, role, first = habit.method, habit.role, habit.streams[0]
    life = min(first.ended, profile.duration) - first.started
    age = _age(profile, first.started, life)
    due = first.started + age

    def aged(harm: Harm, skip: int = 0) -> Blow:
        return Blow(harm, method, "age", age, skip)

    news = first.answers - bool(role.news)
    if news > 0 and not role.renews:
        # A message that is cut off is owed to the client, so the stream that resumes always has a backlog.
        skip, lost = min(2, news // 4), Blow(RESET, method, "response_message", fields=role.news)
        yield 0, "loses a message", first.started + life / news, [lost]
        yield 0, "loses two", first.started + (skip + 1) * life / news, [replace(lost, skip=skip, times=2)]
    if habit.is_open_ended:
        yield 0, "ends cleanly", due, [aged(CLEAN_END)]
    refused = Blow(UNAVAILABLE, method, "request", lasts=_refusal(profile, role.renews))
    yield 0, "is refused", due, [aged(UNAVAILABLE), refused]
    yield 1, "is reset", due, [aged(RESET)]
    yield 1, "is reset on resuming", due, [aged(RESET), Blow(RESET, method, "response")]
    for words, do in role.faults.items():
        own = Blow(Harm(words, do), method, "response_message")
        yield 1, words, due, [replace(own, fields=role.news, skip=min(2, news // 4)) if news > 0 else own]
        yield 2, f"{words} on resuming", due, [aged(RESET), own]
    yield 2, "is unavailable", due, [aged(UNAVAILABLE)]
    yield 2, "never starts", first.started, [Blow(RESET, method, "response")]
    for skip, other in enumerate(habit.streams[1:_MOST_ALIKE], 1):
        yield 1, f"{skip} is reset", other.started + age, [aged(RESET, skip)]
        if habit.is_open_ended:
            yield 2, f"{skip} ends cleanly", other.started + age, [aged(CLEAN_END, skip)]


def _on_calls(habit: MethodUse, profile: Profile) -> Iterator[_Idea]:
    method, calls, tier = habit.method, habit.calls, 0 if habit.role.writes else 2
    # The first calls are often set-up, which a program treats differently from its work.
    usual = min(len(calls) // 3, 3) if len(calls) > 2 else len(calls) - 1
    due, lost = calls[usual].started, Blow(RESET, method, "response", skip=usual)
    yield tier, "loses its answer", due, [lost]
    refused = Blow(UNAVAILABLE, method, "request", lasts=_refusal(profile, habit.role.renews))
    yield 1, "is refused", due, [Blow(UNAVAILABLE, method, "request", skip=usual), refused]
    yield tier + 1, "loses its connection", due, [replace(lost, harm=CUT)]
    if habit.role.writes:
        yield 1, "fails after it ran", due, [replace(lost, harm=UNAVAILABLE)]
        yield 1, "fails before it ran", due, [Blow(UNAVAILABLE, method, "request", skip=usual)]
        kinds = {span.size: index for index, span in reversed(list(enumerate(calls)))}
        others = sorted({0} | {index for size, index in kinds.items() if size != calls[usual].size})
        for index in others[:_MOST_ALIKE]:
            yield 1, f"{index} loses its answer", calls[index].started, [replace(lost, skip=index)]
            yield 2, f"{index} loses its connection", calls[index].started, [replace(lost, harm=CUT, skip=index)]
    if 0 < calls[usual].timeout <= LONGEST_DEADLINE:
        yield tier + 1, "times out", due, [replace(lost, harm=STALL)]


def _on_plain_http(profile: Profile) -> Iterator[_Idea]:
    """The names of plain routes hide their keys, so no rule could match one."""
    calls = sorted(span.started for habit in profile.habits.values() for span in habit.calls if not span.grpc)
    for index in sorted({0, min(len(calls) // 2, 3)}) if calls else ():
        yield 0, f"answer {index} is lost", calls[index], [Blow(CUT, "", "response", skip=index)]
        refused = Blow(HTTP_503, "", "request", lasts=_refusal(profile, False))
        yield 1, f"request {index} is refused", calls[index], [Blow(HTTP_503, "", "request", skip=index), refused]


def _on_connections(profile: Profile) -> Iterator[_Idea]:
    speaks_grpc = any(span.grpc for habit in profile.habits.values() for span in (*habit.streams, *habit.calls))
    for skip, (opened, life) in enumerate(profile.connections[:_MOST_ALIKE]):
        cut = Blow(CUT, "", "connection_age", _age(profile, opened, life), skip)
        due = opened + cut.age
        yield 1, f"connection {skip} is reset", due, [cut]
        if speaks_grpc:
            yield 2, f"connection {skip} is drained", due, [replace(cut, harm=DRAIN)]
        if not skip:
            yield 2, "connections are refused", due, [cut, Blow(CUT, "", "connect", lasts=_refusal(profile, True))]
        yield 3, f"connection {skip} goes silent", due, [replace(cut, harm=BLACK_HOLE)]
    if profile.is_blind:
        yield 2, "the first connection is refused", 0.0, [Blow(CUT, "", "connect")]
