"""The tests that `make cases` repeats on etcd 3.5 are found by what they use."""

import pytest

from tests.support import etcd as support


def by_a_helper():
    return lambda: support.Cluster(3)


@pytest.fixture
def maker():
    return by_a_helper()


@pytest.mark.parametrize(
    ("used", "is_marked"), [(by_a_helper, True), ("etcd_tls", True), ("service", False), (support.tls_flags, False)]
)
def test_use_is_followed_through_parameters_helpers_and_classes(request, used, is_marked):
    assert bool(request.node.get_closest_marker("etcd")) == is_marked


def test_use_is_followed_through_fixtures(request, maker):
    assert request.node.get_closest_marker("etcd")
