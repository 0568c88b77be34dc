"""Records what the disk, the bus and the compute device did and when, in the trace format that Perfetto opens."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from offload_disk.api.handle import Offload
from offload_disk.runtime.counters import Moment, Track


@contextmanager
def record_timeline(offload: Offload, path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a Perfetto trace of the block, also if it fails."""
    session = offload._session
    transport, counters = session.fetcher.transport, session.counters
    first_event = transport.now()
    if transport.streams is not None:
        first_event.synchronize()
    first_time = time.monotonic()

    def micros(moment: Moment) -> float:
        if isinstance(moment, float):
            return max(moment - first_time, 0.0) * 1e6
        moment.synchronize()
        return max(float(first_event.elapsed_time(moment)), 0.0) * 1e3

    with open(path, "w") as file:
        spans = counters.timeline = []
        try:
            yield
        finally:
            counters.timeline = None
            events: list[dict[str, Any]] = [
                {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": track.name.lower()}}
                for track in Track
            ]
            for start, end, track, name in sorted((micros(a), micros(b), track, name) for track, name, a, b in spans):
                events.append({"ph": "X", "name": name, "pid": 1, "tid": track, "ts": start, "dur": end - start})
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
