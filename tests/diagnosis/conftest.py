import pytest

from tests.support.etcd import Etcd
from tests.support.grpc_service import Service


@pytest.fixture(scope="module")
def server():
    with Service() as service:
        yield service


@pytest.fixture(scope="module")
def plain_etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture(scope="module")
def tls_etcd(certs):
    with Etcd(tls=certs.server) as etcd:
        yield etcd


@pytest.fixture(scope="module")
def mtls_etcd(certs):
    with Etcd(tls=certs.server, mutual=True) as etcd:
        yield etcd
