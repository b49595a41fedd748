"""The rule that the page offers for one event."""

from h2scope import events
from h2scope.rules.from_events import rule_file_text, rule_text
from tests.support.logs import WATCH, Log


def test_a_cut_watch_is_replayed_after_its_own_silence_and_not_that_since_the_last_ping():
    log = Log()
    call = log.call(0, 120, ended="cut", status="UNAVAILABLE")
    cut = [events.OpenStream(stream=call.stream, method=WATCH, age_s=120)]
    close = log.closed(120, "upstream", age_s=121, silence_s=4.02, streams_cut=cut, streams_cut_count=1)
    assert "at: {idle: 2m}" in rule_text(close, call)
    assert "at: {idle: 2m}" in rule_file_text(log.events, "log")


def test_a_goaway_of_unknown_age_gives_no_rule():
    log = Log()
    assert rule_text(log.goaway(1, code="ENHANCE_YOUR_CALM", code_value=11, routine=False)) is None
    assert "whose age is not known" in rule_file_text(log.events, "log")
