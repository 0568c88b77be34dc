"""Which threads keep a tensor from being swapped."""

import sys
import threading
from types import SimpleNamespace

import pytest

from offload_disk.runtime.tensors import swapping
from offload_disk.threads import BackgroundThread


@pytest.mark.parametrize(
    ("cls", "name", "uses_weights", "counts"),
    [
        (threading.Thread, "offload-disk-reader", False, True),
        (BackgroundThread, "any name", False, False),
        (BackgroundThread, "offload-disk-reader", True, True),
    ],
)
def test_what_a_thread_declares_decides_and_its_name_does_not(monkeypatch, cls, name, uses_weights, counts):
    started, stop = threading.Event(), threading.Lock()

    def run():
        started.set()
        stop.acquire()

    thread = cls(target=run, name=name)
    thread.uses_weights = uses_weights
    with stop:
        thread.start()
        started.wait()
        ours = {each.ident for each in (thread, threading.current_thread())}
        frames = {ident: frame for ident, frame in sys._current_frames().items() if ident in ours}
        monkeypatch.setattr(swapping, "sys", SimpleNamespace(_current_frames=frames.copy))  # hides other tests' threads
        monkeypatch.setattr(swapping, "_may_call_torch", lambda frame: True)
        assert swapping.others_may_compute() == counts
    thread.join()
