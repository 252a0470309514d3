"""Replay's metrics on the real trace, against the same worked out token by token in NumPy."""

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy

import kvtide

BUDGET = "20%"
BLOCK = 32
HOT, WARM, COLD = range(3)
GRIDS = {"adaptive": (4, 32), "recent": (4, 32), "qevict": (5, 8), "evict": (5, 8)}


class Trace:
    def __init__(self, path):
        tensors = safetensors.numpy.load_file(path)
        with safetensors.safe_open(path, "np") as file:
            self.metadata = file.metadata()
        self.q, self.k, self.v = (
            next(x for name, x in tensors.items() if name.endswith(part)) for part in "qkv"
        )
        self.tokens, self.heads, _ = self.k.shape
        self.prompt = self.tokens - 256
        q, k, v = (x.astype(np.float64).transpose(1, 0, 2) for x in (self.q, self.k, self.v))
        q = q.reshape(self.heads, -1, *q.shape[1:])
        logits = q @ k.transpose(0, 2, 1)[:, None] * float(self.metadata["scale"])
        logits[..., ~np.tri(self.tokens, dtype=bool)] = -np.inf
        self.p = np.exp(logits - logits.max(-1, keepdims=True))  # [head, group, query, key]
        self.p /= self.p.sum(-1, keepdims=True)
        self.output = (self.p @ v[:, None]).transpose(2, 0, 1, 3).reshape(self.tokens, -1)


class Run:
    """One policy, driven through kvtide.Cache, with each token's tier at every checkpoint."""

    def __init__(self, trace, policy):
        cache = kvtide.Cache(
            layers=1,
            query_heads=trace.q.shape[1],
            kv_heads=trace.heads,
            head_dim=trace.k.shape[2],
            scale=float(trace.metadata["scale"]),
            rope_frequencies=json.loads(trace.metadata["rope_frequencies"]),
            budget=BUDGET,
            max_tokens=trace.tokens,
            policy=policy,
        )
        self.sinks, self.window = GRIDS[policy]
        self.spans, self.tiers, self.older, self.stats, outputs = {}, {}, {}, [], []
        edges = [*range(0, trace.prompt, 128), *range(trace.prompt, trace.tokens + 1)]
        for start, end in itertools.pairwise(edges):
            q, k, v = (x[start:end] for x in (trace.q, trace.k, trace.v))
            outputs.append(cache.attend(0, q.astype(np.float32), k, v))
            self.stats.append(cache.stats())
            if end >= trace.prompt and (end - trace.prompt) % BLOCK == 0:
                self.spans[end] = cache.tiers(0)
                self.older[end] = (cache.stats().sealed_tokens - self.sinks) // self.window
                self.tiers[end] = np.zeros((trace.heads, end), int)
                for row, spans in zip(self.tiers[end], self.spans[end], strict=True):
                    for span in spans:
                        row[span.start : span.end] = ["hot", "warm", "cold"].index(span.tier)
        self.output = np.concatenate(outputs).reshape(trace.tokens, -1)

    def older_tiers(self, t, head):
        return self.tiers[t][head, self.sinks :: self.window][: self.older[t]]

    def warm(self, t, head):
        return [span for span in self.spans[t][head] if span.tier == "warm"]


def missed_masses(trace, run):
    missed, least = [], []
    for t in list(run.tiers)[:-1]:
        for head, tiers in enumerate(run.tiers[t]):
            future = trace.p[head, :, t : t + BLOCK, :t].sum((0, 1))
            future[:5] = 0
            future /= future.sum()
            missed.append(future[tiers == COLD].sum())
            starts = np.arange(run.sinks, t, run.window)
            windows = np.sort(np.add.reduceat(future, starts))
            least.append(windows[: (tiers[starts] == COLD).sum()].sum())
    return np.mean(missed), np.mean(least)


def lookups(trace, run):
    late = np.arange(trace.prompt, trace.tokens)
    distant = (np.arange(trace.tokens) >= 36) & (late[:, None] - np.arange(trace.tokens) >= 256)
    chosen = ((trace.p[:, :, late] * distant).sum(-1) > 0.5).reshape(-1, len(late)).T
    ours, exact = (x.output[late].reshape(*chosen.shape, -1)[chosen] for x in (run, trace))
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    return {"lookups": chosen.sum(), "lookup_error": error}


def global_lir(trace, run):
    eligible = rescued = 0
    for head in range(trace.heads):
        columns = [run.older_tiers(t, head) for t in run.tiers]
        for window in range(len(columns[-1])):
            history = "".join("hxx"[c[window]] for c in columns if window < len(c))
            eligible += sum(len(episode) >= 4 for episode in history.split("h"))
            rescued += history.count("xxxxh")
    return rescued / eligible


def churn(trace, run):
    values = []
    for head in range(trace.heads):
        kept = [set(np.flatnonzero(run.older_tiers(t, head) != COLD)) for t in run.tiers]
        pairs = itertools.pairwise(kept)
        values += [1 - len(a & b) / len(a | b) if a | b else 0 for a, b in pairs]
    return np.mean(values)


def score_agreement(trace, run):
    cosines = []
    for t in run.tiers:
        for head in range(trace.heads):
            if warm := run.warm(t, head):
                own = np.array([span.score for span in warm])
                exact = np.array([trace.p[head, :, :t, s.start : s.end].sum() for s in warm])
                cosines.append(own @ exact / np.linalg.norm(own) / np.linalg.norm(exact))
    return np.mean(cosines) if cosines else None


def warm_hits(trace, run, ordinary):
    """The bytes of each window that was hit, as it was at its first hit."""
    hits = {}
    for t in list(run.tiers)[:-1]:
        for head in range(trace.heads):
            lost = trace.p[head, :, t : t + BLOCK, :t] * (ordinary.tiers[t][head] == COLD)
            for span in run.warm(t, head):
                if lost[..., span.start : span.end].sum(-1).max() > 0.03:
                    hits.setdefault((head, span.start), span.bytes)
    return list(hits.values())


@pytest.fixture(scope="module")
def trace(real_trace):
    return Trace(real_trace)


@pytest.mark.parametrize("policy", GRIDS)
def test_every_metric_matches_numpy(trace, real_trace, replay, policy):
    (report,) = replay(real_trace, "--budget", BUDGET)
    run, ordinary = Run(trace, policy), Run(trace, "evict")
    missed, least = missed_masses(trace, run)
    ours, exact = run.output[trace.prompt :], trace.output[trace.prompt :]

    def errors(parts):
        norms = [np.linalg.norm(x.reshape(parts, -1), axis=1) for x in (ours - exact, exact)]
        return norms[0] / norms[1]

    hits, last = warm_hits(trace, run, ordinary), run.stats[-1]
    metrics = report["policies"][policy]
    blocks = metrics.pop("blocks")
    agreement = score_agreement(trace, run)
    assert metrics.pop("score_agreement") == (agreement and pytest.approx(agreement, rel=1e-5))
    assert metrics == pytest.approx(
        {
            "future_missed_mass": missed,
            "least_missed_mass": least,
            "output_error": errors(1)[0],
            "median_output_error": np.median(errors(len(exact))),
            **lookups(trace, run),
            "global_lir": global_lir(trace, run),
            "churn": churn(trace, run),
            "recalls": 0,
            "peak_backing_bytes": 0,
            "peak_bytes": last.peak_bytes,
            "peak_hot_bytes": max(stats.hot_bytes for stats in run.stats),
            "peak_warm_bytes": max(stats.warm_bytes for stats in run.stats),
            "peak_overhead_bytes": max(stats.overhead_bytes for stats in run.stats),
            "promotions": last.promotions,
            "warm_hits": len(hits),
            "recovery_events": last.promotions + len(hits),
            "recovery_bytes": last.promoted_bytes + sum(hits),
        },
        rel=1e-5,
    )
    by_block = errors(len(blocks))
    assert [block["output_error"] for block in blocks] == pytest.approx(by_block, rel=1e-5)
