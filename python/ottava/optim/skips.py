"""Counts skipped steps on the device, and warns when a run keeps skipping."""

import warnings

import torch
from torch import Tensor

# A GradScaler skips steps by design, while it halves the loss scale from 2**16.
_PATIENCE = 10
_PATIENCE_WITH_SCALER = 30

# The steps over which scattered skips are counted. It doubles with each warning.
_WINDOW = 50


class SkipCounter:
    def __init__(self, total: int = 0) -> None:
        self._counts = torch.tensor([total, 0], dtype=torch.int64, device="cpu")
        self._on_host = self._counts
        self._warned_at = 0
        self._window, self._steps_in_window, self._total_before_window = _WINDOW, 0, total

    @property
    def total(self) -> int:
        return int(self._counts[0])

    def counts(self, device: torch.device) -> Tensor:
        """The steps skipped in all and in a row, for `compute_step_status` to advance."""
        if self._counts.device != device:
            on_host = self._counts.cpu()
            self._on_host = on_host.pin_memory() if device.type == "cuda" else on_host
            self._counts = self._on_host.to(device)
        return self._counts

    def report(self, with_scaler: bool) -> None:
        """Warns of many skips. On a GPU it reads an earlier step's counts, rather than wait."""
        if self._on_host is not self._counts:
            self._on_host.copy_(self._counts, non_blocking=True)
        total, in_a_row = self._on_host.tolist()
        if in_a_row < self._warned_at:
            self._warned_at = 0
        patience = _PATIENCE_WITH_SCALER if with_scaler else _PATIENCE
        if in_a_row >= max(patience, 2 * self._warned_at):
            self._warned_at = in_a_row
            _warn(f"{in_a_row} steps in a row ({total} in all)", "is not learning")
        self._steps_in_window += 1
        if self._steps_in_window == self._window:
            skipped = total - self._total_before_window
            self._steps_in_window, self._total_before_window = 0, total
            if 2 * skipped > self._window and skipped >= patience and not self._warned_at:
                self._window *= 2
                _warn(f"{skipped} of its last {self._window // 2} steps", "is hardly learning")


def _warn(skipped: str, effect: str) -> None:
    warnings.warn(
        f"ottava.optim.AdamW has skipped {skipped} because a gradient was not finite: "
        f"the model {effect}",
        RuntimeWarning,
        stacklevel=3,
    )
