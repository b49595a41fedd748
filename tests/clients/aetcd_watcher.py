"""python aetcd_watcher.py HOST:PORT PREFIX

PyPI's aetcd, used as its manual shows: it prints each change under PREFIXw/, for ever.
"""

import asyncio
import sys

import aetcd


async def main(address, prefix):
    host, _, port = address.rpartition(":")
    async with aetcd.Client(host, int(port)) as client:
        async for event in await client.watch_prefix(f"{prefix}w/".encode()):
            print(event.kv.mod_revision, flush=True)


asyncio.run(main(*sys.argv[1:]))
