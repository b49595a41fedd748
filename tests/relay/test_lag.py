"""The timer whose lateness is the loop's lag."""

import pytest

from h2scope.app.loop_health import LagTimer
from h2scope.outputs.tally import Tally
from tests.support import net
from tests.support.waiting import wait_until


def test_it_counts_once_it_is_due_and_says_when_that_is_next():
    now, lags, tally = 0.0, [], Tally()
    timer = LagTimer(tally, lags.append, lambda: now)
    waits = []
    for step in (0.04, 0.04, 0.32, 0.05):
        now += step
        waits.append(timer.run())
    assert waits == pytest.approx([0.06, 0.02, 0.1, 0.05])
    assert lags == pytest.approx([0.3]) and tally.lag_sum == pytest.approx(0.3)


def test_ten_ticks_begin_a_new_second_of_pauses():
    now, tally = 0.0, Tally()
    timer = LagTimer(tally, clock=lambda: now)
    for _ in range(25):
        now += 0.125
        timer.run()
    assert (len(tally.pauses), len(tally.waits), sum(tally.lags)) == (3, 3, 25)


def test_it_runs_in_a_proxy_that_has_no_traffic(run_proxy):
    proxy = run_proxy("--upstream", net.free_address())
    wait_until(lambda: proxy.metrics().value("h2scope_loop_lag_seconds_count") >= 5)
