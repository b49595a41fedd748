import pytest

from tests.support.pcap import pcap
from tests.support.tls_capture import Explained


@pytest.fixture
def keylog(tmp_path):
    return tmp_path / "keys.log"


@pytest.fixture
def explain(tmp_path):
    def explain(tcp, *keylogs, **options):
        (path := tmp_path / "tls.pcap").write_bytes(pcap(tcp))
        return Explained(path, *keylogs, **options)

    return explain
