"""A client that calls nearly every method of etcd's on one connection, again and again, with failures among them."""

import contextlib
import random

import grpc

from tests.support import etcd_client as api
from tests.support.protobuf import encode

_AUTH, _MAINTENANCE = "/etcdserverpb.Auth/", "/etcdserverpb.Maintenance/"
_ELECTION, _LOCK = "/v3electionpb.Election/", "/v3lockpb.Lock/"


def call_everything(client, rounds, seed=0, **options):
    rng = random.Random(seed)

    def call(method, fields=None):
        with contextlib.suppress(grpc.RpcError):
            return client.call(method, fields, **options)

    lease = client.grant(600)
    with client.watch(b"/app/", b"/app0") as watch, client.keep_alive() as keeper:
        for turn in range(rounds):
            key, name = f"/app/{seed}/{turn}".encode(), f"name-{seed}-{turn}".encode()
            revision = client.put(key, rng.randbytes(rng.choice([5, 300, 40_000])), **options)
            watch.response()
            keeper.renew(lease)
            short = client.grant(60, **options)
            leader = call(_ELECTION + "Campaign", {1: name, 2: short, 3: b"me"}).data(2)
            steps = [
                (api.PUT, {1: name, 2: b"value"}),
                (api.PUT, {1: name, 2: b"x", 3: 12345}),
                (api.RANGE, {1: key}),
                (api.RANGE, {1: b"missing"}),
                (api.RANGE, {1: b"x", 2: b"z"}),
                (api.RANGE, {1: b"/app/", 2: b"/app0", 3: 2}),
                (api.RANGE, {1: key, 4: revision + 1000}),
                (api.DELETE, {1: b"missing"}),
                (api.DELETE, {1: b"x", 2: b"z"}),
                (api.DELETE, {1: name}),
                (api.TXN, {1: {3: name}, 2: {2: {1: name, 2: b"v"}}, 3: {1: {1: name}}}),
                (api.COMPACT, {1: revision - 1}),
                (api.TIME_TO_LIVE, {1: rng.choice([lease, 77])}),
                ("/etcdserverpb.Lease/LeaseLeases", {}),
                (api.STATUS, {}),
                (api.MEMBER_LIST, {}),
                (_MAINTENANCE + "Alarm", {}),
                (_MAINTENANCE + "Hash", {}),
                (_MAINTENANCE + "HashKV", {1: revision}),
                (_AUTH + "UserAdd", {1: name, 2: b"", 3: {1: 1}}),
                (_AUTH + "UserGrantRole", {1: name, 2: b"root"}),
                (_AUTH + "UserList", {}),
                (_AUTH + "RoleAdd", {1: name}),
                (_ELECTION + "Leader", {1: name}),
                (_ELECTION + "Proclaim", {1: leader, 2: b"still me"}),
                ("/grpc.health.v1.Health/Check", {}),
                ("/example.Other/Method", {1: key}),
            ]
            for step in rng.sample(steps, len(steps)):
                call(*step)
            call(_ELECTION + "Resign", {1: leader})
            call(_LOCK + "Unlock", {1: call(_LOCK + "Lock", {1: name, 2: short}).data(2)})
            client.revoke(short, **options)
            with client.watch(name) as brief:
                brief.send(encode({3: {}}))
