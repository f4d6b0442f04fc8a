"""Makes Ctrl-C wait for the end of a step, which would otherwise update only some parameters."""

import signal
import threading
from collections.abc import Callable
from types import FrameType


def run_whole(work: Callable[[], None]) -> None:
    """A second Ctrl-C does not wait, so that it can still end work that is stuck."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work()
    waiting: list[FrameType | None] = []

    def wait(number: int, frame: FrameType | None) -> None:
        if waiting:
            handler(number, waiting.pop())
        else:
            waiting.append(frame)

    try:
        signal.signal(signal.SIGINT, wait)
        return work()
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(signal.SIGINT, waiting.pop())
