"""Real captures that begin in mid-connection or lack packets, held against the whole capture."""

import os
import random

from tests.support import cuts, programs
from tests.support.capture import Capture
from tests.support.etcd import Etcd, etcdctl_process
from tests.support.etcd_client import EtcdClient
from tests.support.every_method import call_everything
from tests.support.hops import HAProxy, Nghttpx
from tests.support.kubernetes import ApiServer, Pki

SEEDS = int(os.environ.get("CUT_SEEDS", "12"))
CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"


def test_cuts_and_gaps_at_random_packets_make_nothing_wrong(etcd, start, tmp_path):
    """The headers are those of gRPC's C core, grpc-go, HAProxy and nghttp2."""
    hops = [start(kind(etcd.address)).address for kind in (HAProxy, Nghttpx)]
    with Capture(tmp_path / "capture", etcd.address, *hops) as capture:
        start(etcdctl_process(etcd.address, "watch", "--prefix", "/app/"))
        for seed, address in enumerate([etcd.address, etcd.address, *hops]):
            with EtcdClient(address) as client:
                call_everything(client, 4, seed, **({"timeout": 60} if seed % 2 else {}))
    segments = cuts.segments_of(capture.path, capture.ports)
    whole, inferred = cuts.read(segments), set()
    assert whole.frames().total() >= 20
    for seed in range(SEEDS):
        rng = random.Random(seed)
        rest = segments[rng.randrange(len(segments)) :]
        late = cuts.read(rest)
        assert cuts.wrong_claims(whole, late) + cuts.missed_frames(whole, rest, late) == [], seed
        spoilt = cuts.read(cuts.without(segments, set(rng.sample(range(len(segments)), 20))))
        assert cuts.wrong_claims(whole, spoilt) == [], seed
        inferred |= {call.method for part in (late, spoilt) for call in part.calls().values() if call.method_inferred}
    assert len(inferred) >= 10


def test_kube_apiservers_calls_get_their_methods_when_joined_late(start, tmp_path):
    etcd = start(Etcd(version="3.5"))
    plain = [f"--etcd-servers=http://{etcd.address}", "--etcd-cafile=", "--etcd-certfile=", "--etcd-keyfile="]
    with Capture(tmp_path / "whole", etcd.address) as capture:
        api = ApiServer(Pki(tmp_path / "pki"), [], *plain)
        api.command = [word for word in api.command if word != "--etcd-servers="]
        start(api)
        work(api, range(10))
        with Capture(tmp_path / "late", etcd.address) as late_capture:
            work(api, range(10, 110))
    whole, late = (cuts.read(cuts.segments_of(one.path, one.ports)) for one in (capture, late_capture))
    named, total = cuts.share_named(late)
    decode = f"-dtcp.port=={capture.ports[0]},http2"
    paths = programs.run("tshark", "-n", "-r", late_capture.path, decode, "-Tfields", "-ehttp2.headers.path").stdout
    print(f"of {total} calls, h2scope names {named} and tshark {paths.count('/etcdserverpb.')}")
    assert total >= 400 and named >= 0.95 * total
    assert cuts.wrong_claims(whole, late) == [] and late.causes() <= whole.causes()


def work(api, numbers):
    for number in numbers:
        assert api.request(CONFIG_MAPS, "POST", {"metadata": {"name": f"map-{number}"}}).status == 201
        for path in (f"{CONFIG_MAPS}/map-{number}", f"{CONFIG_MAPS}?limit=5", "/readyz"):
            api.request(path)
        api.request(f"{CONFIG_MAPS}/map-{number - 3}", "DELETE")
