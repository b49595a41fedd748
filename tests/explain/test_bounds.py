"""What a log can make `explain` keep."""

from h2scope.explain import memory, sources
from h2scope.explain.account import corrected
from h2scope.explain.reading import Reading
from h2scope.explain.witnesses import Witness
from tests.support.logs import Log


def test_a_log_is_read_only_as_far_as_memory_allows_and_the_account_says_so(tmp_path, monkeypatch):
    log, sizes = Log(), iter([0, 0, 0])
    for number in range(100):
        log.reset(number, number + 1)
    monkeypatch.setattr(sources, "CHUNK_SIZE", 4096)
    monkeypatch.setattr(memory, "_resident_bytes", lambda: next(sizes, 1 << 30))
    account, _ = Reading().account_of([log.write(tmp_path / "log")])
    assert 0 < account.failed_calls < 100
    assert any("would take too much memory" in note for note in account.notes)


def test_a_time_that_two_clocks_put_outside_the_calendar_is_still_written():
    witness = Witness(0, "front", ["log"], 0.0, 0.0, skew=9e10)
    assert corrected(witness, 1.0) == "1970-01-01T00:00:00.000000Z"
