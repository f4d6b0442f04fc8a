"""Makes Ctrl-C wait for the end of a change that must not be left half made, such as a step.

It uses `_signal` because the wrappers in `signal` take a fifth as long as a whole small step.
"""

import _signal  # type: ignore[import-not-found]
import threading
from signal import SIGINT
from types import FrameType


class Uninterrupted:
    """A context manager. A second Ctrl-C does not wait, so that it can end work that is stuck."""

    def __enter__(self) -> None:
        self._handler = _signal.getsignal(SIGINT)
        self._waiting: list[FrameType | None] = []
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._is_active = callable(self._handler) and on_main_thread
        if self._is_active:
            _signal.signal(SIGINT, self._wait)

    def __exit__(self, *_: object) -> None:
        if self._is_active:
            _signal.signal(SIGINT, self._handler)
            if self._waiting:
                self._handler(SIGINT, self._waiting.pop())

    def _wait(self, number: int, frame: FrameType | None) -> None:
        if self._waiting:
            self.__exit__()
        else:
            self._waiting.append(frame)
