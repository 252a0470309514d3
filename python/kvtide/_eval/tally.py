"""Sums up the trials of one configuration against those of the stock cache."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray

from kvtide._eval.trial import Trial

BLOCK = 32  # Neighbouring positions are alike, so the bootstrap draws them in blocks.
_RESAMPLES = 2000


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


def divergence(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """The KL from `theirs`, of log-probabilities along the last axis."""
    terms = (theirs.exp() * (theirs - ours)).nan_to_num(0)  # Where both give a token no chance.
    return terms.sum(-1).clamp_min(0)


def _blocks(values: NDArray[np.float64]) -> list[NDArray[np.float64]]:
    """Cuts the last axis into blocks of BLOCK positions."""
    return np.split(values, range(BLOCK, values.shape[-1], BLOCK), axis=-1)


def mean_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """A seeded 95% block-bootstrap interval for the mean of [passages, positions]."""
    blocks = [row for block in _blocks(values) for row in block]
    sums, sizes = np.array([b.sum() for b in blocks]), np.array([b.size for b in blocks])
    draws = np.random.default_rng(0).integers(len(blocks), size=(_RESAMPLES, len(blocks)))
    low, high = np.quantile(sums[draws].sum(1) / sizes[draws].sum(1), [0.025, 0.975])
    return float(low), float(high)


@dataclasses.dataclass
class Tally:
    policy: str
    budget: str
    budget_bytes: int = 0
    peak_bytes: int = 0
    backing_bytes: int = 0
    recalls: int = 0
    read_bytes: int = 0
    kl: list[list[float]] = dataclasses.field(default_factory=list)
    agreed: list[bool] = dataclasses.field(default_factory=list)
    recalled: list[bool] = dataclasses.field(default_factory=list)
    first_divergence: list[int] = dataclasses.field(default_factory=list)

    def add(self, trial: Trial, reference: Trial) -> None:
        ours, theirs = trial.log_probs, reference.log_probs
        self.kl.append(divergence(ours, theirs).tolist())
        self.agreed += (ours.argmax(-1) == theirs.argmax(-1)).tolist()
        self.recalled += trial.recalled
        self.first_divergence.append(len(trial.free_run))
        self.peak_bytes = max(self.peak_bytes, trial.peak_bytes)
        self.backing_bytes = max(self.backing_bytes, trial.backing_bytes)
        self.recalls += trial.recalls
        self.read_bytes += trial.read_bytes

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
        )
