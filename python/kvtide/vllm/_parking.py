"""The scheduler's use of a sidecar: it names checkpoints, and finds those of any replica.

A store can only be asked for a name. So beside a snapshot go a few *signs*: tiny snapshots, each
named after the hash of one of its blocks, whose notes give its name. They stand closer together
toward its end, and at depths that a binary search visits.
"""

import contextlib
import dataclasses
import hashlib
import json
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import kvtide
from kvtide import _core
from kvtide._tokens import common_length
from kvtide.client import Client, NotFoundError
from kvtide.vllm._messages import Park, Report
from kvtide.vllm._prefixes import Prefix
from kvtide.vllm._shape import Shape
from kvtide.vllm._sidecar import Sidecar

_MOST_SEARCHES = 8  # Each may hold a snapshot until its request starts.
_PATIENCE_SECONDS = 10  # A request that has waited so long for the sidecar reads its prompt.


def key_for(*parts: Any) -> str:
    """A snapshot's name, less its rank."""
    return "vllm-" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def sign_depths(blocks: int) -> list[int]:
    """For each power of two, its last three multiples up to `blocks`."""
    steps = [1 << bit for bit in range(blocks.bit_length())]
    return sorted({depth for step in steps for depth in range(step, blocks + 1, step)[-3:]})


class _Found(NamedTuple):
    tokens: int
    snapshots: list[bytes]  # For each rank.


@dataclasses.dataclass
class _Upload:
    name: str
    prefix: Prefix | None  # None if it gets no signs.
    ranks_left: int


class Parking:
    """`engine` tells apart the replicas that cannot use each other's snapshots."""

    def __init__(
        self, address: str, shape: Shape, *, ranks: int, engine: str, unnamed: bool
    ) -> None:
        self._searcher, self._writer = Sidecar(address, 4), Sidecar(address, 1)
        self._shape = shape
        self._ranks = ranks
        self._engine = engine
        self._unnamed = unnamed
        self._epoch: tuple[str, ...] = ()  # In every name, after a reset.
        self._uploads: dict[int, _Upload] = {}
        # By request. Each searches once, so a snapshot that fails cannot fail again.
        self._deadlines: dict[str, float] = {}
        self._searches: dict[str, Future[_Found | None]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._uploads)

    def name_of(self, request: Any) -> str | None:
        """None unless it names a conversation, and its token ids tell all that it holds."""
        name = (request.kv_transfer_params or {}).get("kvtide_conversation")
        if not isinstance(name, str) or request.mm_features or request.prompt_embeds is not None:
            return None
        adapter = request.lora_request and (request.lora_request.name, request.lora_request.path)
        return key_for(name, request.cache_salt, adapter, *self._epoch)

    def find(self, request: Any, prefix: Prefix, known: int, limit: int) -> int | None:
        """The tokens in the store, if more than `known`, or else 0; None while it searches."""
        name, key, now = self.name_of(request), request.request_id, time.monotonic()
        signed = self._unnamed and limit - known >= prefix.block_tokens
        if known >= limit or (name is None and not signed):
            return 0
        patient = now < self._deadlines.setdefault(key, now + _PATIENCE_SECONDS)
        if patient and key not in self._searches:
            if len(self._searches) >= _MOST_SEARCHES or any(
                upload.name == name for upload in self._uploads.values()
            ):
                return None
            self._searches[key] = self._searcher.submit(
                "search the sidecar",
                lambda client: self._search(client, name, prefix, known, limit),
            )
        if (search := self._searches.get(key)) is None:
            return 0
        if not search.done():
            return None if patient else 0
        found = search.result()
        return found.tokens if found and known < found.tokens <= limit else 0

    def take(self, request: Any) -> list[bytes] | None:
        """Ends the request's search, and gives the snapshots that it found."""
        self._deadlines[request.request_id] = 0
        search = self._searches.pop(request.request_id, None)
        found = search.result() if search is not None and search.done() else None
        return found.snapshots if found else None

    def forget(self, request: Any) -> None:
        self._deadlines.pop(request.request_id, None)
        self._searches.pop(request.request_id, None)

    def park(self, checkpoint: int, prefix: Prefix, name: str | None) -> Park:
        tokens = list(prefix.tokens)
        key = name or self._key(prefix.hashes[-1], prefix.length, tokens[-prefix.block_tokens :])
        self._uploads[checkpoint] = _Upload(key, None if name else prefix, self._ranks)
        return Park(checkpoint, key, json.dumps({"tokens": tokens}).encode())

    def learn(self, report: Report) -> None:
        for checkpoint, stored in report.parked:
            upload = self._uploads[checkpoint]
            upload.ranks_left -= 1
            if not stored:
                upload.prefix = None
            if upload.ranks_left == 0:
                del self._uploads[checkpoint]
                if upload.prefix is not None:
                    self._post_signs(upload.name, upload.prefix)

    def reset(self) -> None:
        """From now on, no name is one that has been used, here or by another replica."""
        self._epoch = (uuid.uuid4().hex,)
        self._searches.clear()
        for upload in self._uploads.values():
            upload.prefix = None

    def close(self) -> None:
        self._searcher.close()
        self._writer.close()

    def _key(self, block: bytes, *parts: Any) -> str:
        return key_for(self._engine, block.hex(), *parts, *self._epoch)

    def _post_signs(self, name: str, prefix: Prefix) -> None:
        note = json.dumps({"snapshot": name, "length": prefix.length}).encode()
        keys = [self._key(prefix.hashes[depth - 1]) for depth in sign_depths(len(prefix.hashes))]

        def post(client: Client) -> None:
            blank = kvtide.Cache(1, query_heads=1, kv_heads=1, head_dim=8, budget="1MiB", threads=1)
            sign = blank.to_bytes(note=note)
            for key in keys:
                client.import_snapshot(key, sign, expendable=True)

        self._writer.submit("list a snapshot in the sidecar", post)

    def _read_signs(self, client: Client, prefix: Prefix) -> Iterator[tuple[int, dict[str, Any]]]:
        """Those that a binary search meets, with the tokens up to each."""
        depth = 0
        for bit in reversed(range(len(prefix.hashes).bit_length())):
            if (deeper := depth + (1 << bit)) <= len(prefix.hashes):
                with contextlib.suppress(NotFoundError):
                    sign = client.export_snapshot(self._key(prefix.hashes[deeper - 1]))
                    depth = deeper
                    yield depth * prefix.block_tokens, json.loads(_core.read_note(sign))

    def _search(
        self, client: Client, name: str | None, prefix: Prefix, known: int, limit: int
    ) -> _Found | None:
        if name is not None and (found := self._fetch(client, name, prefix, limit)):
            return found
        signs = list(self._read_signs(client, prefix)) if self._unnamed else []
        for tokens, sign in reversed(signs):
            hoped = min(sign["length"], tokens + prefix.block_tokens)
            if tokens > known and self._shape.can_resume(sign["length"], hoped):
                return self._fetch(client, sign["snapshot"], prefix, limit, tokens, sign["length"])
        return None

    def _fetch(
        self,
        client: Client,
        name: str,
        prefix: Prefix,
        limit: int,
        hashed_tokens: int = 0,
        length: int | None = None,
    ) -> _Found | None:
        """A sign has vouched for the first `hashed_tokens`; the rest are compared by their ids."""
        try:
            snapshots = [client.export_snapshot(f"{name}-{rank}") for rank in range(self._ranks)]
        except NotFoundError:
            return None
        notes = {_core.read_note(snapshot) for snapshot in snapshots}
        tokens = json.loads(min(notes))["tokens"]
        shared = min(limit, max(hashed_tokens, common_length(prefix.tokens, tokens)))
        length = length or len(tokens)
        # Where a name is used for a new conversation, only a template's opening is shared.
        worthwhile = shared >= min(length, prefix.block_tokens)
        usable = len(notes) == 1 and worthwhile and self._shape.can_resume(length, shared)
        return _Found(shared, snapshots) if usable else None
