"""The whole search, on make-believe commands and a fake clock."""

import json
import random
import signal
from pathlib import Path

import pytest

from h2scope.config.rules import parse_rules
from h2scope.events import Candidate
from h2scope.explore.experiments import CLEAN_END, CUT, RESET, UNAVAILABLE
from h2scope.explore.report import render
from tests.explore import actors
from tests.explore.actors import HOLDER, NEVER, Actor, Conduct, only
from tests.support.etcd_client import KEEP_ALIVE, PUT, RANGE, WATCH

OTHER = {"streams": ("/other.Feed/Follow",), "calls": ()}
WRITER = {"streams": (), "life": 3}
GAP, REPEAT = {"kind": "watch-gap"}, {"kind": "write-repeated"}


def explore(actor, **options):
    return actors.explore(actor, Path("out"), **options)[0]


def kinds(actor, **options):
    result = explore(actor, **options)
    assert result.error is None
    return [bug.kind for bug in result.bugs]


def said(result):
    return " ".join(" ".join(render(result, False, 120)).split())


@pytest.mark.parametrize(
    ("actor", "kind"),
    [
        (Actor(react=only(WATCH, CLEAN_END, back_after=NEVER)), "watch-abandoned"),
        (Actor(life=6, react=only(WATCH, CLEAN_END, back_after=NEVER)), "watch-abandoned"),
        (Actor(react=only(WATCH, RESET, comes_back_empty=True)), "watch-abandoned"),
        (Actor(react=only(WATCH, CLEAN_END, back_after=NEVER, exits_after=0.25)), "watch-abandoned"),
        (Actor(life=6, react=only(WATCH, CLEAN_END, back_after=NEVER, status=1)), "watch-abandoned"),
        (Actor(**OTHER, react=only(harm=CLEAN_END, back_after=NEVER)), "stream-abandoned"),
        (Actor(**HOLDER, ttl=4, react=only(KEEP_ALIVE, back_after=NEVER)), "stream-abandoned"),
        (Actor(**WRITER, react=only(PUT, CUT, back_after=NEVER, hangs=True)), "hang"),
        (Actor(streams=(), react=only(PUT, CUT, back_after=NEVER)), "hang"),
        (Actor(**WRITER, react=only(PUT, CUT, status=3)), "exit-status"),
        (Actor(streams=(), life=20, react=only(PUT, CUT, status=3)), "exit-status"),
        (Actor(**OTHER, react=only(harm=CLEAN_END, exits_after=0.5, status=1)), "exit-status"),
        (Actor(**WRITER, react=only(PUT, CUT, exits_after=0, status=-signal.SIGSEGV)), "crash"),
        (Actor(**WRITER, react=only(PUT, CUT, finding=REPEAT, status=1)), "write-repeated"),
        (Actor(start_up=12, react=only(WATCH, finding=GAP)), "watch-gap"),
        (Actor(**OTHER, react=only(firings=2, finding={"kind": "retry-storm"})), "retry-storm"),
    ],
)
def test_each_bug_is_reported_once(actor, kind):
    assert kinds(actor, budget=240 if actor.life == 20 else 120) == [kind]


@pytest.mark.parametrize(
    ("actor", "words"),
    [
        (Actor(life=4), "No bug found"),
        (Actor(react=only(WATCH, back_after=6)), "takes 6s to call Watch again"),
        (Actor(react=only(WATCH, CLEAN_END, back_after=12)), "No bug found"),
        (Actor(life=2.5, react=only(WATCH, back_after=6)), "too soon to judge"),
        (Actor(react=only(back_after=NEVER, exits_after=0.25, status=1)), "fails loudly, with exit status 1"),
        (Actor(react=only(WATCH, is_struck_again=True, exits_after=0.75, status=5)), "fails loudly"),
        (Actor(react=only(WATCH, back_after=NEVER, exits_after=5, status=1)), "fails loudly"),
        (Actor(react=only(WATCH, back_after=NEVER, exits_after=0.25, complains=True)), "exits early, with status 0"),
        (Actor(**WRITER, react=only(PUT, back_after=0.1, complains=True, status=1)), "fails loudly"),
        (Actor(**OTHER, react=only(harm=CLEAN_END, back_after=NEVER, exits_after=0.25)), "exits early"),
        (Actor(**HOLDER, ttl=60, react=only(KEEP_ALIVE, back_after=20)), "too soon to judge"),
        (Actor(react=only(WATCH, finding=GAP | {"confidence": "possible"})), "No bug found"),
        (Actor(react=only(WATCH, finding=GAP | {"withdrawn": "it was wrong"})), "No bug found"),
        (Actor(react=only(WATCH, finding=GAP | {"listener": "background"})), "No bug found"),
        (Actor(react=only(WATCH, finding={"kind": "stream-reset"})), "No bug found"),
        (
            Actor(**WRITER, react=only(finding=REPEAT), when_clean=lambda _: Conduct(finding=REPEAT)),
            "`write-repeated` was not counted as a bug, since it is also found with no fault",
        ),
    ],
)
def test_what_only_looks_like_a_bug_is_none(actor, words):
    result = explore(actor)
    assert not result.bugs and not result.untried and words in said(result)


def test_with_strict_a_loud_failure_is_a_bug():
    assert kinds(Actor(**WRITER, react=only(PUT, back_after=NEVER, exits_after=0, status=1)), is_strict=True) == [
        "exit-status"
    ]


@pytest.mark.parametrize("seed", range(8))
def test_a_command_that_fails_or_hangs_by_chance_has_no_bug(seed):
    dice = random.Random(seed)

    def by_chance(_):
        return Conduct(**{"hangs": True} if seed % 2 else {"status": 1}) if dice.random() < 0.3 else Conduct()

    assert not explore(Actor(**WRITER, react=by_chance, when_clean=by_chance)).bugs


def test_a_bug_is_shrunk_to_the_least_that_shows_it_and_its_file_loads():
    def react(experiment):
        first = experiment.blows[0]
        return Conduct(finding=GAP) if first.at == "response_message" and first.times == 2 else Conduct()

    result, files = actors.explore(Actor(react=react), Path("out"))
    [bug] = result.bugs
    assert (bug.rules, bug.shown, bug.runs, bug.evidence) == ("out/watch-gap.yaml", 10, 10, ["the proof"])
    [rule] = parse_rules(files[Path(bug.rules)].encode(), bug.rules).rules
    assert (rule.times, rule.skip, rule.match.fields, rule.match.listener) == (2, 0, {"created": "false"}, [])
    assert "#   again watch-gap.yaml\n" in files[Path(bug.rules)]


def test_a_refusal_is_shortened_only_while_it_still_works():
    def react(experiment):
        return Conduct(finding=GAP) if experiment.method and experiment.refusal > 0.5 else Conduct()

    assert explore(Actor(calls=(), react=react)).bugs[0].fault.endswith("for 750ms")


def test_a_storm_that_other_runs_slow_down_is_found_by_a_run_alone():
    [bug] = explore(Actor(**OTHER, react=only(firings=2, harm=UNAVAILABLE, storms=True))).bugs
    assert (bug.kind, bug.shown, bug.runs) == ("retry-storm", 4, 4)


@pytest.mark.parametrize(("start", "found"), [(11, []), (12, ["watch-gap"])])
def test_a_gap_of_one_revision_that_other_runs_writes_fill_is_found_by_a_run_alone(start, found):
    assert kinds(Actor(react=only(WATCH, RESET, resumes_at=start))) == found


@pytest.mark.parametrize(("reopens_at", "found"), [(NEVER, ["watch-gap"]), (3.5, [])])
def test_a_watch_on_a_new_connection_is_a_resume_unless_clean_runs_open_one_too(reopens_at, found):
    rivals = [Candidate(cause=cause, summary="", check="") for cause in ("watch-gap", "watch-of-another-client")]
    finding = GAP | {"confidence": "possible", "candidates": rivals}

    def react(experiment):
        return Conduct(finding=finding) if experiment.method == WATCH and experiment.due < 3 else Conduct()

    assert kinds(Actor(reopens_at=reopens_at, react=react)) == found


def test_asking_again_for_a_compacted_revision_is_told():
    result = explore(Actor(react=only(WATCH, CLEAN_END, resumes_at=11, compacted_to=20)))
    assert "asks again for a revision that it was told is compacted" in said(result) and not result.bugs


def test_a_larger_fault_that_always_works_beats_a_smaller_one_that_often_does():
    turns = iter(range(1000))

    def react(experiment):
        is_shown = experiment.firings == 2 or next(turns) % 5 < 3
        return Conduct(finding=GAP) if experiment.method == WATCH and is_shown else Conduct()

    [bug] = explore(Actor(calls=(), react=react)).bugs
    assert bug.shown == bug.runs >= 4 and (", then" in bug.fault or "again" in bug.fault)


def test_text_from_the_wire_stays_in_its_comment():
    method, summary = "/evil.S/[a]*: #\nrules: []", "x\nrules: [] \x1b[2J \u2028version: 9"
    actor = Actor(streams=(method,), calls=(), react=only(method, finding={"kind": "retry-storm", "summary": summary}))
    result, files = actors.explore(actor, Path("out"))
    [(path, text)] = files.items()
    assert path.parent == Path("out") and "\x1b" not in text + said(result)
    assert parse_rules(text.encode(), "x").rules[0].match.method == ["/evil.S/[[]a][*]: #\nrules: [[]]"]


def test_every_planned_and_shrunk_fault_is_a_valid_rule():
    seen = set()

    def react(experiment):
        seen.update([experiment, *experiment.smaller()])
        return Conduct()

    explore(Actor(streams=(WATCH, KEEP_ALIVE, "/other.Feed/Follow"), calls=(PUT, RANGE), ttl=4, react=react))
    assert len(seen) > 40
    for experiment in seen:
        parse_rules(json.dumps({"rules": experiment.rules("r")}).encode(), experiment.words)
    assert max(one.refusal for one in seen if one.method == KEEP_ALIVE) == 1.0


def test_a_small_budget_is_kept_and_what_was_left_out_is_named():
    result = explore(Actor(), budget=8)
    assert result.duration_s <= 8 and result.tried and result.error is None
    assert "No time to try these" in said(result) and result.untried[-1] in said(result)
    assert not set(result.tried) & set(result.untried)


def test_a_bug_that_there_was_no_time_to_confirm_is_not_called_one():
    result = explore(Actor(calls=(), react=only(WATCH, CLEAN_END, back_after=NEVER)), budget=20)
    assert not result.bugs and [bug.rules for bug in result.unconfirmed] == ["out/unconfirmed/watch-abandoned.yaml"]


@pytest.mark.parametrize("jobs", [1, 6])
@pytest.mark.parametrize("life", [1, 12])
def test_a_command_that_always_fails_is_not_explored(jobs, life):
    result = explore(Actor(life=life, when_clean=lambda _: Conduct(status=4)), jobs=jobs)
    assert "fails with no fault injected" in result.error and "exit status 4" in result.error
    assert result.duration_s < 60


def test_a_command_that_never_connects_is_not_explored():
    assert "did not connect to the proxy" in explore(Actor(start_up=NEVER), budget=20).error


def test_runs_that_get_in_each_others_way_are_made_one_at_a_time():
    actor = Actor(
        **WRITER, react=only(PUT, CUT, finding=REPEAT), when_clean=lambda scene: Conduct(status=scene.company)
    )
    result = explore(actor, uses_id=False)
    assert [bug.kind for bug in result.bugs] == ["write-repeated"] and "one at a time" in said(result)
