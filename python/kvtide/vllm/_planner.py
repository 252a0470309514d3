"""Decides where each request starts, where its cache is kept for others, and who waits for whom.

It takes vLLM's requests, and gives orders for the workers.
"""

import bisect
import dataclasses
import itertools
from typing import Any, NamedTuple

from kvtide.vllm._messages import Drop, Keep, Order, Release, Report, Start
from kvtide.vllm._parking import Parking
from kvtide.vllm._prefixes import Prefix, PrefixIndex
from kvtide.vllm._shape import Shape


@dataclasses.dataclass(frozen=True)
class Rules:
    """What vLLM's configuration allows."""

    block_tokens: int  # Of a request's hashes.
    reuses: bool = True  # Prefix caching is on.
    splits: bool = True  # A prompt may be read in chunks.
    # In a hybrid model a request can start only where vLLM has kept the recurrent state, which it
    # does at multiples of this.
    state_tokens: int | None = None


class Hit(NamedTuple):
    checkpoint: int | None = None
    tokens: int = 0


@dataclasses.dataclass
class _Plan:
    """For a request, from when it is first looked up until it finishes or is preempted."""

    request: Any
    prefix: Prefix
    hit: Hit = dataclasses.field(default_factory=Hit)
    stops: list[int] = dataclasses.field(default_factory=list)  # Where checkpoints are to be made.
    position: int | None = None  # The end of the tokens scheduled, once it has started.
    prompt_checkpoint: int | None = None


class Planner:
    def __init__(self, shape: Shape, rules: Rules, parking: Parking | None = None) -> None:
        self._shape = shape
        self._rules = rules
        self._parking = parking
        self._unit = rules.state_tokens or rules.block_tokens
        self._index = PrefixIndex()
        self._numbers = itertools.count()
        self._plans: dict[str, _Plan] = {}
        self._readers: dict[str, _Plan] = {}  # Those that have started, and have stops ahead.
        self._orders: list[Order] = []

    @property
    def busy(self) -> bool:
        """Whether the workers have something to hear or to tell, even with no request."""
        return bool(self._orders) or (self._parking is not None and self._parking.busy)

    def look_up(self, request: Any, limit: int) -> Hit:
        """The best checkpoint for a waiting request, which takes at most `limit` tokens of it."""
        if (plan := self._plans.get(request.request_id)) is None or (
            plan.prefix.length != request.num_tokens
        ):
            plan = _Plan(request, self._prefix(request, request.num_tokens))
            self._plans[request.request_id] = plan
        usable = (
            Hit(number, tokens)
            for number, tokens in self._index.relatives(plan.prefix, limit)
            if self._shape.can_resume(self._index.prefixes[number].length, tokens)
        )
        plan.hit = next(usable, Hit())
        plan.stops = self._stops(plan) if self._rules.reuses else []
        return plan.hit

    def better_start(self, request: Any, limit: int) -> int | None:
        """After `look_up`: the tokens that the sidecar has, if more; None if it is best to wait."""
        plan = self._plans[request.request_id]
        if any(self._follows(plan, reader, limit) for reader in self._readers.values()):
            return None
        if self._parking is None:
            return 0
        return self._parking.find(request, plan.prefix, plan.hit.tokens, limit)

    def hit(self, request: Any) -> Hit:
        return self._plans[request.request_id].hit

    def clip(self, request: Any, start: int, count: int) -> int:
        """Shortens a chunk of `count` tokens, so that it ends at the next stop."""
        plan = self._plans[request.request_id]
        if not plan.stops or not self._splits(request):
            return count
        ahead = (stop - start for stop in plan.stops if start < stop < request.num_tokens)
        return min(count, next(ahead, count))

    def stops_at(self, request: Any, position: int) -> bool:
        return position in self._plans[request.request_id].stops

    def start(self, request: Any, parked_tokens: int = 0) -> None:
        """From the hit, or else with so many tokens from the sidecar."""
        plan, snapshots = self._plans[request.request_id], None
        if self._parking is not None:
            snapshots = self._parking.take(request)
        if parked_tokens:
            plan.hit = Hit(None, parked_tokens)
            plan.stops = [stop for stop in plan.stops if stop > parked_tokens]
        plan.position = plan.hit.tokens
        if plan.stops:
            self._readers[request.request_id] = plan
        self._orders.append(
            Start(
                request.request_id,
                plan.hit.tokens,
                plan.hit.checkpoint,
                snapshots if parked_tokens else None,
            )
        )

    def advance(self, request: Any, position: int) -> None:
        """The step that is being scheduled takes the request to `position`."""
        self._plans[request.request_id].position = position

    def begin_step(self) -> None:
        """Makes the checkpoints that the last step has reached."""
        for name, plan in list(self._readers.items()):
            while plan.stops and plan.stops[0] <= (plan.position or 0):
                prefix = self._prefix(plan.request, plan.stops.pop(0))
                number = self._keep(plan, prefix, ends=False)
                if prefix.length == plan.request.num_prompt_tokens:
                    plan.prompt_checkpoint = number
                else:
                    self._park(number, prefix)
            if not plan.stops:
                del self._readers[name]

    def end(self, request: Any, tokens: int, *, completed: bool = False) -> None:
        """Frees the request's cache, and keeps its first `tokens` as a checkpoint."""
        self._readers.pop(request.request_id, None)
        if self._parking is not None and request.is_finished():
            self._parking.forget(request)
        plan = self._plans.pop(request.request_id, None)
        if plan is None or plan.position is None:
            return
        name = self._parking.name_of(request) if completed and self._parking else None
        if self._rules.state_tokens:
            tokens -= tokens % self._rules.state_tokens
        reusable = self._rules.reuses and tokens >= self._unit
        if not reusable and name is None:
            self._orders.append(Release(request.request_id))
            return
        prefix = self._prefix(request, tokens)
        number = self._keep(plan, prefix, ends=True)
        if completed:
            self._park(number, prefix, name)
        if not reusable:
            self._drop(number)
        # A template may leave the answer out of the next turn.
        elif completed and (early := plan.prompt_checkpoint) in self._index.prefixes:
            prompt = self._index.prefixes[early]
            if not self._shape.can_resume(tokens, prompt.length):
                self._park(early, prompt)

    def reset(self) -> None:
        """Forgets every checkpoint, here and in the sidecar."""
        for number in list(self._index.prefixes):
            self._drop(number)
        if self._parking is not None:
            self._parking.reset()

    def learn(self, report: Report) -> None:
        for number in report.dropped:
            self._drop(number)  # Other ranks may still have it.
        if report.new_weights:
            self.reset()
        if self._parking is not None:
            self._parking.learn(report)

    def take_orders(self) -> list[Order]:
        orders, self._orders = self._orders, []
        return orders

    def _prefix(self, request: Any, length: int) -> Prefix:
        return Prefix.of(request, length, self._rules.block_tokens)

    def _splits(self, request: Any) -> bool:
        return self._rules.splits and not request.mm_features

    def _stops(self, plan: _Plan) -> list[int]:
        """The prompt's end; and where it leaves a checkpoint that it shares but cannot use."""
        end = plan.request.num_prompt_tokens
        if self._rules.state_tokens:
            end = (end - 1) // self._unit * self._unit
        stops = {end}
        if self._splits(plan.request):
            _, shared = next(self._index.relatives(plan.prefix, end), (None, 0))
            stops.add(shared - shared % self._unit)
        return sorted(stop for stop in stops if stop >= plan.hit.tokens + self._unit)

    def _follows(self, plan: _Plan, reader: _Plan, limit: int) -> bool:
        """Whether `reader` will soon have read more of the request than its hit has."""
        shared = min(plan.prefix.common(reader.prefix), reader.stops[-1], limit)
        stop = shared - shared % self._unit
        if stop < plan.hit.tokens + self._unit:
            return False
        if stop in reader.stops:
            return True
        if not self._rules.state_tokens and any(
            shared <= later <= 2 * shared and self._shape.can_resume(later, shared)
            for later in reader.stops
        ):
            return True
        if (reader.position or 0) > stop or not self._splits(reader.request):
            return False
        bisect.insort(reader.stops, stop)
        return True

    def _keep(self, plan: _Plan, prefix: Prefix, *, ends: bool) -> int:
        for twin in self._index.equal_to(prefix):
            self._drop(twin)
        number = next(self._numbers)
        self._index.add(number, prefix)
        self._orders.append(Keep(plan.request.request_id, prefix.length, number, ends))
        return number

    def _park(self, number: int, prefix: Prefix, name: str | None = None) -> None:
        if self._parking is not None:
            self._orders.append(self._parking.park(number, prefix, name))

    def _drop(self, number: int) -> None:
        if number in self._index.prefixes:
            self._index.remove(number)
            self._orders.append(Drop(number))
