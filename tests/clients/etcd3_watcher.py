"""python etcd3_watcher.py HOST:PORT PREFIX

PyPI's etcd3, under the usual loop that watches again after an error, from the revision that it had reached.
"""

import sys

import etcd3
import grpc

address, prefix = sys.argv[1:]
host, _, port = address.rpartition(":")
client = etcd3.client(host, int(port))
revision = client.get_prefix_response(f"{prefix}w/").header.revision
while True:
    try:
        changes, _ = client.watch_prefix(f"{prefix}w/", start_revision=revision + 1)
        for change in changes:
            revision = change.mod_revision
            print(revision, flush=True)
    except etcd3.exceptions.RevisionCompactedError:
        revision = client.get_prefix_response(f"{prefix}w/").header.revision
    except (grpc.RpcError, etcd3.exceptions.Etcd3Exception) as error:
        print(type(error).__name__, file=sys.stderr)
