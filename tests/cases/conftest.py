"""Every case is also put to a capture of its traffic (tests/support/parity.py)."""

import pytest

from tests.support import parity


@pytest.fixture(autouse=True)
def _also_from_a_capture(request):
    """It is set up before `start`, so it ends after the proxies have been compared."""
    mark = request.node.get_closest_marker("capture_differs")
    parity.current = case = parity.Case(mark and mark.args[0])
    yield
    parity.current = None
    request.node.user_properties += [("capture", result) for result in case.results]
