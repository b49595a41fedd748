import pytest

from tests.soak.run import soak


@pytest.mark.timeout(400)
def test_a_minute_of_faults_restarts_and_storms_loses_nothing(tmp_path):
    checks = soak(60, seed=1, directory=tmp_path, storm_scale=0.05)
    assert [check.text for check in checks if not check.passed] == []
