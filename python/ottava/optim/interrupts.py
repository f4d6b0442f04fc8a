"""Makes Ctrl-C wait for the end of a step, which would otherwise update only some parameters.

It uses `_signal` because the wrappers in `signal` take a fifth as long as a whole small step.
"""

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from signal import SIGINT
from types import FrameType


def run_whole(work: Callable[[], None]) -> None:
    """A second Ctrl-C does not wait, so that it can still end work that is stuck."""
    handler = _signal.getsignal(SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work()
    waiting: list[FrameType | None] = []

    def wait(number: int, frame: FrameType | None) -> None:
        if waiting:
            handler(number, waiting.pop())
        else:
            waiting.append(frame)

    try:
        _signal.signal(SIGINT, wait)
        return work()
    finally:
        _signal.signal(SIGINT, handler)
        if waiting:
            handler(SIGINT, waiting.pop())
