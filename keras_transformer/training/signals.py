"""Holding back Ctrl-C and SIGTERM until a step has ended."""

import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any


class HeldSignals:
    """`received` is the number of the signal that came, or 0. A second one acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._old_handlers: dict[int, Any] = {}
        self._fit: FrameType | None = None

    def hold(self) -> None:
        """For as long as the `fit` that calls this is running."""
        self.release()
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            self._fit = next((frame for frame in callers if frame.f_code.co_name == "fit"), None)
            for number in (signal.SIGINT, signal.SIGTERM):
                self._old_handlers[number] = signal.signal(number, self._note)

    def release(self) -> None:
        self._fit = None
        while self._old_handlers:
            signal.signal(*self._old_handlers.popitem())

    def _note(self, number: int, frame: FrameType | None) -> None:
        # Keras tells no callback when `fit` ends in an exception.
        is_over = self._fit and all(
            each is not self._fit for each, _ in traceback.walk_stack(frame)
        )
        self.release()
        if is_over:
            signal.raise_signal(number)
        else:
            self.received = number
