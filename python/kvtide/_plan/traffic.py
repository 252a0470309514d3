"""What a decode step reads: the weights once, and each sequence's cache once."""

import dataclasses

from kvtide._plan.shape import Holding


@dataclasses.dataclass(frozen=True)
class Traffic:
    stock: Holding
    weight_bytes: int

    def _step_bytes(self, batch: int, kv_bytes: int) -> int:
        return self.weight_bytes + batch * (self.stock.state_bytes + kv_bytes)

    def share(self, tokens: int, batch: int = 1) -> float:
        kv_bytes = self.stock.kv_bytes(tokens)
        return batch * kv_bytes / self._step_bytes(batch, kv_bytes)

    def speedup(self, tokens: int, batch: int, kept_bytes: int = 0) -> float:
        """If each sequence kept only so much; by default the ceiling."""
        dense = self._step_bytes(batch, self.stock.kv_bytes(tokens))
        return dense / self._step_bytes(batch, kept_bytes)


def recommend(traffic: Traffic, tokens: int, batch: int, kept_bytes: int) -> str:
    share, gain = traffic.share(tokens, batch), traffic.speedup(tokens, batch, kept_bytes)
    where = f"At {tokens:,} tokens and batch {batch}, KV is {share:.1%} of decode traffic"
    if kept_bytes >= traffic.stock.kv_bytes(tokens):
        return f"{where}, and this configuration is no smaller: it will save nothing."
    if gain < 1.1:
        return (
            f"{where}: this will save memory but no time. If memory is not short, keep the 16-bit "
            "cache; if it is, q8_0/f16 is the cautious first step."
        )
    return (
        f"{where}: this will save memory, and decoding may be up to {gain:.2f} times as fast. "
        "Measure the cost in quality with kvtide eval."
    )
