"""Putting off Ctrl-C and the like until a step has ended and been saved."""

import signal
import threading
import time
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import Self

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that this process has had already


class Interrupted(Exception):
    """The run has stopped, after saving, because of the signal `number`."""

    def __init__(self, number: int) -> None:
        self.number = number


class Interruption:
    """Within this context a signal is only noted. A second Ctrl-C still acts at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._number, self._time = 0, 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # as under nohup
                    self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def received(self) -> int:
        """Return the signal that any rank has had, or 0. All ranks must call it."""
        if not dist.is_initialized():
            return self._number
        number = torch.tensor(self._number, device=self._device)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    def _note(self, number: int, _: object) -> None:
        if not self._number:
            self._number, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _ECHO_SECONDS:
            raise KeyboardInterrupt
