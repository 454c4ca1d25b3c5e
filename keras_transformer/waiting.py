"""When a wait passes a few seconds, the command says what it is doing. The library is silent."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

PATIENCE_SECONDS = 3.0

_screens: list[TextIO] = []


@contextlib.contextmanager
def waits_shown() -> Iterator[None]:
    """Meanwhile long waits are named on standard error, even while that is muted for TensorFlow."""
    with contextlib.ExitStack() as stack:
        if sys.stderr is not None:
            copy = os.dup(sys.stderr.fileno())
            _screens.append(stack.enter_context(os.fdopen(copy, "w", errors="backslashreplace")))
            stack.callback(_screens.pop)
        yield


@contextlib.contextmanager
def waiting(doing: str) -> Iterator[None]:
    """Marks work that may be long, with words such as "Loading the model"."""
    if not _screens:
        yield
        return
    from tqdm import tqdm

    def say(screen: TextIO) -> None:
        with contextlib.suppress(OSError), tqdm.external_write_mode(sys.stderr):
            print(f"{doing}...", file=screen, flush=True)

    timer = threading.Timer(PATIENCE_SECONDS, say, [_screens[-1]])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # So that its line comes before whatever the work leads to.
