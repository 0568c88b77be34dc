"""Defers Ctrl-C during a change that must not stop half-way."""

import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block has ended. It costs system calls, so it is not for the hot path."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[int] = []  # keeps no frame, because its references would prevent tensors from being swapped
    try:
        signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, inspect.currentframe())
