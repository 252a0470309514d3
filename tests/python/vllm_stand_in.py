"""The least engine that drives the vLLM plugin's planner, ledger and caches as vLLM does.

Its model's queries, keys and values depend on every earlier token and on the salt. So a request
that starts from the wrong cache gives other outputs than one that reads its own tokens.
"""

import dataclasses
import hashlib
import itertools
import zlib

import numpy as np
import torch

import kvtide
from kvtide import _core
from kvtide._options import translate
from kvtide.vllm._batch import Batch, Rows
from kvtide.vllm._caches import Caches
from kvtide.vllm._ledger import Ledger
from kvtide.vllm._messages import Fault
from kvtide.vllm._parking import Parking
from kvtide.vllm._planner import Planner, Rules
from kvtide.vllm._translation import shape_of
from kvtide.vllm._uploads import Uploads

BLOCK, EXTENT_BYTES, CHUNK, NAN_TOKEN = 32, 8192, 128, 99
LAYERS = [kvtide.Layer(4, 2, 32)] * 2
_ROWS = np.random.default_rng(0).standard_normal((4096, 8, 32), np.float32)


@dataclasses.dataclass(eq=False)
class Request:
    request_id: str
    all_token_ids: list
    cache_salt: str | None = None
    kv_transfer_params: dict | None = None
    mm_features: tuple = ()
    lora_request: object = None
    prompt_embeds = output = error = None
    reused = position = 0

    @property
    def num_tokens(self):
        return len(self.all_token_ids)

    num_prompt_tokens = num_tokens

    @property
    def states(self):
        """For each token, a digest of all up to it."""
        seed = zlib.crc32(repr((self.cache_salt, self.mm_features, self.lora_request)).encode())
        steps = itertools.accumulate(
            self.all_token_ids, lambda crc, token: zlib.crc32(bytes([token]), crc), initial=seed
        )
        return list(steps)[1:]

    @property
    def block_hashes(self):
        return [hashlib.sha256(b"%d" % crc).digest() for crc in self.states[BLOCK - 1 :: BLOCK]]

    def is_finished(self):
        return self.position == self.num_tokens or self.error is not None

    def rows(self):
        rows = _ROWS[np.array(self.states) % len(_ROWS)]
        rows[np.array(self.all_token_ids) == NAN_TOKEN] = np.nan
        return rows

    def is_right(self, layers=LAYERS):
        cache = kvtide.Cache(layers[:1], budget="1GiB")
        expected = cache.attend(0, *np.split(self.rows(), [4, 6], axis=1))[-1]
        return np.allclose(self.output, expected, atol=2e-3)


class Engine:
    def __init__(
        self, budget="4MiB", blocks=256, server=None, model_id="stand-in", layers=LAYERS, **options
    ):
        self._layers, extents = layers, blocks * sum(one.shares_layer is None for one in layers)
        options, pool = translate(layers, budget, {"model_id": model_id, **options})
        pool.lend(EXTENT_BYTES)
        pool = _core.Pool.create(pool)
        self._memory = np.empty((extents + 1) * EXTENT_BYTES, np.uint8)
        first = -(-self._memory.ctypes.data // 64) * 64
        pool.add_extents([first + i * EXTENT_BYTES for i in range(extents)])
        cache = _core.Cache.create(options, pool)
        self.shape = shape = shape_of(cache, layers, EXTENT_BYTES, 2048)
        self.parking = server and Parking(server, shape, ranks=1, engine="", unnamed=True)
        self.caches = Caches(options, pool, uploads=server and Uploads(server, 0))
        self._batch = Batch(self.caches, layers)
        self.planner = Planner(shape, Rules(BLOCK), self.parking)
        self.ledger = Ledger(shape, blocks)
        self.most_running = self.tokens_read = 0

    def run(self, *token_lists, **fields):
        requests = [Request(str(i), tokens, **fields) for i, tokens in enumerate(token_lists)]
        while (left := [one for one in requests if not one.is_finished()]) or self.planner.busy:
            self.planner.begin_step()
            self._execute([(one, count) for one in left if (count := self._schedule(one))])
        return requests

    def _schedule(self, request):
        name, limit = request.request_id, request.num_tokens - 1
        if name not in self.ledger:
            checkpoint, tokens = self.planner.look_up(request, limit)
            parked = self.planner.better_start(request, limit)
            if parked is None or not self.ledger.admit(name, limit + 1, checkpoint, tokens):
                return 0
            self.planner.start(request, parked)
            request.position = request.reused = parked or tokens
        start = request.position
        count = self.planner.clip(request, start, min(CHUNK, request.num_tokens - start))
        self.planner.advance(request, start + count)
        return count

    def _execute(self, batch):
        self.caches.obey(self.planner.take_orders())
        rows = [one.rows()[one.position : one.position + count] for one, count in batch]
        places = Rows(
            list(itertools.accumulate(map(len, rows), initial=0)),
            [request.position + count for request, count in batch],
        )
        packed = torch.from_numpy(np.concatenate([_ROWS[:0], *rows]))
        q, output = packed[:, :4], torch.zeros(len(packed), 4, 32)
        self._batch.begin([request.request_id for request, _ in batch])
        for number, layer in enumerate(self._layers):
            fresh = packed[:, 4:].clone()
            k, v = fresh.split(2, 1) if layer.shares_layer is None else (None, None)
            self._batch.attend(number, places, q, k, v, output)
            fresh.fill_(7)  # As a graph would use that memory again.
        self._batch.end()
        self.tokens_read += len(q)
        self.most_running = max(self.most_running, len(self.caches))

        failures = {}
        if report := self.caches.take_report():
            self.planner.learn(report)
            failures = {failure.request: failure for failure in report.failures}
        for (request, count), end in zip(batch, places.starts[1:], strict=True):
            request.position, request.output = request.position + count, output[end - 1].numpy()
            if failure := failures.get(request.request_id):
                request.position = 0
                request.error = failure.cause if failure.fault is Fault.FATAL else None
            if failure or request.is_finished():
                self.ledger.release(request.request_id)
                self.planner.end(request, request.position, completed=not failure)
