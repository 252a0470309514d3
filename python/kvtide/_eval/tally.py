"""Sums up the trials of one configuration against those of the stock cache."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvtide._eval.trial import Trial

BLOCK = 32  # Neighbouring positions are alike, so the bootstrap draws them in blocks.
_RESAMPLES = 2000
_Z = 1.96


@dataclasses.dataclass(frozen=True)
class Mark:
    """One question: the KL at each token of its answer, and who got it right."""

    kind: str
    kl: NDArray[np.float64]
    stock_right: bool
    kept: bool


@dataclasses.dataclass(frozen=True)
class QuestionResult:
    """`kept` of the stock cache's right answers; its interval is of their share."""

    asked: int
    kl: float
    kl_low: float
    kl_high: float
    stock_right: int
    kept: int
    kept_low: float
    kept_high: float


@dataclasses.dataclass(frozen=True)
class Result:
    """One row of the report. KL is in nats, from the stock cache's distribution."""

    policy: str
    budget: str
    budget_bytes: int
    peak_bytes: int
    kl: float
    kl_low: float
    kl_high: float
    kl_p99: float
    kl_by_position: list[float]
    top1_agreement: float
    facts_recalled: int
    facts_asked: int
    first_divergence: list[int]
    backing_bytes: int
    recalls_per_token: float
    read_bytes_per_token: float
    index_bytes: int
    questions: QuestionResult | None
    questions_by_kind: dict[str, QuestionResult]


def divergence(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The KL from `theirs`, of log-probabilities along the last axis."""
    terms = (theirs.exp() * (theirs - ours)).nan_to_num(0)  # Where both give a token no chance.
    return terms.sum(-1).clamp_min(0)


def _blocks(values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """Cuts the last axis into blocks of BLOCK positions."""
    return np.split(values, range(BLOCK, values.shape[-1], BLOCK), axis=-1)


def mean_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """A seeded 95% block-bootstrap interval for the mean of [passages, positions]."""
    return bootstrap([row for block in _blocks(values) for row in block])


def bootstrap(blocks: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """A seeded 95% interval for the mean of all the values, which are drawn block by block."""
    sums, sizes = np.array([b.sum() for b in blocks]), np.array([b.size for b in blocks])
    draws = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    low, high = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return float(low), float(high)


def share_interval(hits: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    spread = _Z * math.sqrt(hits * (count - hits) / max(1, count) + _Z**2 / 4)
    middle, whole = hits + _Z**2 / 2, count + _Z**2
    return max(0, (middle - spread) / whole), min(1, (middle + spread) / whole)


def _sum_up(marks: Sequence[Mark]) -> QuestionResult:
    kl = [mark.kl for mark in marks]
    right, kept = sum(mark.stock_right for mark in marks), sum(mark.kept for mark in marks)
    mean = float(np.concatenate(kl).mean())
    return QuestionResult(
        len(marks), mean, *bootstrap(kl), right, kept, *share_interval(kept, right)
    )


@dataclasses.dataclass
class Tally:
    policy: str
    budget: str
    budget_bytes: int = 0
    peak_bytes: int = 0
    backing_bytes: int = 0
    index_bytes: int = 0
    recalls: int = 0
    read_bytes: int = 0
    kl: list[list[float]] = dataclasses.field(default_factory=list)
    agreed: list[bool] = dataclasses.field(default_factory=list)
    recalled: list[bool] = dataclasses.field(default_factory=list)
    first_divergence: list[int] = dataclasses.field(default_factory=list)
    marks: list[Mark] = dataclasses.field(default_factory=list)

    def add(self, trial: Trial, reference: Trial) -> None:
        ours, theirs = trial.log_probs, reference.log_probs
        self.kl.append(divergence(ours, theirs).tolist())
        self.agreed += (ours.argmax(-1) == theirs.argmax(-1)).tolist()
        self.recalled += trial.recalled
        self.first_divergence.append(len(trial.free_run))
        self.peak_bytes = max(self.peak_bytes, trial.peak_bytes)
        self.backing_bytes = max(self.backing_bytes, trial.backing_bytes)
        self.index_bytes = max(self.index_bytes, trial.index_bytes)
        self.recalls += trial.recalls
        self.read_bytes += trial.read_bytes
        for answer, stock in zip(trial.answers, reference.answers, strict=True):
            kl = divergence(answer.log_probs, stock.log_probs).double().cpu().numpy()
            self.marks.append(Mark(stock.question.kind, kl, stock.right, answer.right))

    def result(self) -> Result:
        kl = np.array(self.kl)
        low, high = mean_interval(kl)
        return Result(
            policy=self.policy,
            budget=self.budget,
            budget_bytes=self.budget_bytes,
            peak_bytes=self.peak_bytes,
            kl=float(kl.mean()),
            kl_low=low,
            kl_high=high,
            kl_p99=float(np.quantile(kl, 0.99)),
            kl_by_position=[float(block.mean()) for block in _blocks(kl)],
            top1_agreement=float(np.mean(self.agreed)),
            facts_recalled=sum(self.recalled),
            facts_asked=len(self.recalled),
            first_divergence=self.first_divergence,
            backing_bytes=self.backing_bytes,
            recalls_per_token=self.recalls / kl.size,
            read_bytes_per_token=self.read_bytes / kl.size,
            index_bytes=self.index_bytes,
            questions=_sum_up(self.marks) if self.marks else None,
            questions_by_kind={
                kind: _sum_up([mark for mark in self.marks if mark.kind == kind])
                for kind in sorted({mark.kind for mark in self.marks})
            },
        )
