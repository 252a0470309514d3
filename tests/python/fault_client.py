"""A client that the fault run can kill: it serves one JSON order a line."""

import hashlib
import json
import sys
import time

import numpy as np

from kvtide import Cache
from kvtide.client import connect
from sidecar import SHAPE, rows

TIMEOUT = 2
ONE_LAYER = SHAPE | {"layers": 1}


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def fingerprint(cache):
    return digest(
        *(part for head in cache.read(0) for part in (head.positions, head.keys, head.values))
    )


def note_for(number):
    """Every third fills several of a store's pieces."""
    return (b"%7d " % number) * (300_000 if number % 3 == 0 else 1)


class Orders:
    client = cache = None

    def connect(self, address, transport):
        if self.client is not None:
            self.client.close()
        self.client = self.cache = None
        self.client = connect(address, transport=transport, timeout=TIMEOUT)

    def create(self):
        self.cache = self.client.create(**ONE_LAYER)
        return self.cache.rescue_name

    def step(self, tokens, seed):
        return digest(self.cache.attend(0, *rows(tokens, seed)))

    def count(self):
        return self.cache.stats().tokens_seen

    def park(self, name, number):
        self.cache.park(name, note=note_for(number), keep=True)

    def send(self, name, number):
        self.client.import_snapshot(name, Cache(**ONE_LAYER).to_bytes(note=note_for(number)))

    def fetch(self, name):
        cache = Cache.from_bytes(self.client.export_snapshot(name))
        return digest(cache.note), fingerprint(cache)

    def resume(self, name):
        cache = self.client.resume(name)
        return digest(cache.note), fingerprint(cache)

    def delete(self, name):
        self.client.delete(name)


if __name__ == "__main__":
    orders = Orders()
    print(flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        start, value, error = time.monotonic(), None, None
        try:
            value = getattr(orders, name)(*arguments)
        except (ConnectionError, LookupError, MemoryError) as failure:
            value, error = str(failure), type(failure).__name__
        print(json.dumps([value, error, time.monotonic() - start]), flush=True)
