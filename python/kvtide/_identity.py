"""Tells a model from others of its shape by a sample of its weights, wherever it came from."""

import hashlib
from typing import Any


def weights_digest(model: Any) -> str:
    """Of a torch module."""
    digest = hashlib.sha256()
    for weights in model.parameters():
        if weights.is_floating_point() and not weights.is_meta:
            sample = weights.detach().flatten()[:: weights.numel() // 64 + 1]
            digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
