"""What is compared of a frozen snapshot. testdata/snapshots.json holds it for each sample."""

import dataclasses
import hashlib
import json

import numpy as np

import kvtide

POLICY_STATE = b"""value_energy filled_windows square_by_age pairs_by_age query_energy queries
    tokens_since_routing latent_energy""".split()
ADDED_SINCE = ["whole_tokens", "indexed_windows", "index_bytes", "index_limit_bytes"]
ADDED_SINCE += ["lossless_tokens"]


def digest(parts):
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def policy_state(cache):
    """Each named list, as a snapshot of today's version has it."""
    saved = cache.to_bytes()
    for name in POLICY_STATE:
        # The last, as a statistic of each window may have the same name.
        _, found, rest = saved.rpartition(len(name).to_bytes(4, "little") + name)
        if found and (name != b"value_energy" or b"filled_windows" in saved):
            yield rest[: 4 + 8 * int.from_bytes(rest[:4], "little")]


def observe(path):
    """Its statistics, its contents, its policy's state, and its outputs for one more token."""
    cache = kvtide.Cache.load(path, model_id="sample", kernels="reference")
    shapes = cache._layers
    stats = dict(cache.stats())
    for name in ("scratch_bytes", *ADDED_SINCE):  # The first is the machine's.
        stats.pop(name, None)
    layers = range(len(shapes))
    spans = [[dataclasses.astuple(s) for head in cache.tiers(i) for s in head] for i in layers]
    rows = [part.tobytes() for i in layers for head in cache.read(i) for part in head]
    state, outputs = list(policy_state(cache)), []
    for i, shape in enumerate(shapes):
        query = shape.query_heads, shape.head_dim + shape.latent * shape.value_dim, 2
        key, value = (shape.kv_heads, shape.head_dim, 3), (shape.kv_heads, shape.value_dim, 5)
        q, k, v = (
            np.float32(np.arange(heads * dim) * step % 7 - 3).reshape(1, heads, -1)
            for heads, dim, step in (query, key, value)
        )
        outputs.append(cache.attend(i, q / 4, k / 2, v).tobytes())
    return {
        "stats": stats,
        "tiers": digest([json.dumps(spans).encode()]),
        "rows": digest(rows),
        "outputs": digest(outputs),
        "policy": digest(state),
    }
