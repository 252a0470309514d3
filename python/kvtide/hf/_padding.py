"""A single token's padding flags, read from a GPU without waiting for its work."""

from typing import Any

import torch


def would_wait(flags: torch.Tensor) -> bool:
    return flags.is_cuda


class LatePadding:
    """Starts the flags on their way to the host, ahead of the step's own work."""

    def __init__(self, real: torch.Tensor) -> None:
        self._real = real[:, 0].to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(real.device).record_event()

    def padded_rows(self) -> list[int]:
        self._copied.synchronize()
        return [row for row, real in enumerate(self._real.tolist()) if not real]

    def __deepcopy__(self, memo: dict[int, Any]) -> "LatePadding":
        return self
