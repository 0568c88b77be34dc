"""The totals that `Offload.stats` returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from offload_disk.runtime import Session


@dataclass(frozen=True)
class Stats:
    """Totals since offloading was enabled. Models that share a session share them."""

    bytes_read: int  # also those of wrong guesses, and those that were mapped
    bytes_written: int
    stall_seconds: float  # the onload device was idle, waiting for weights
    prefetch_hits: int
    prefetch_misses: int
    stand_in_reads: int  # reads of a weight outside its `forward` that were not prefetched
    peak_device_bytes: int
    peak_host_bytes: int
    io_backend: str
    fallbacks: tuple[str, ...]
    results_reused: int  # calls of a layer or an encoder that were answered without its weights
    passes_shared: int  # guidance passes that ran on another's read
    passes_discarded: int  # those that were guessed wrongly
    bytes_mapped: int = 0  # the part of `bytes_read` that was mapped from the page cache, and so never moved
    chunked_calls: int = 0  # calls of a block or a layer that were computed in chunks


def stats_of(sessions: Sequence[Session]) -> Stats:
    """A pipeline has several sessions if its models were offloaded one by one."""
    counters = [session.counters for session in sessions]
    read, written = map(sum, zip(*(session.disk_bytes() for session in sessions), strict=True))
    engine = sessions[0].fetcher.engine
    return Stats(
        bytes_read=read,
        bytes_written=written,
        stall_seconds=sum(each.idle_first_load.seconds + each.idle_streaming.seconds for each in counters),
        prefetch_hits=sum(each.prefetch_hits for each in counters),
        prefetch_misses=sum(each.prefetch_misses for each in counters),
        stand_in_reads=sum(each.stand_in_reads for each in counters),
        peak_device_bytes=sum(each.device.peak for each in counters),
        peak_host_bytes=sum(each.host.peak for each in counters),
        io_backend=engine.name,
        fallbacks=tuple(dict.fromkeys(message for session in sessions for message in session.fallbacks.messages)),
        results_reused=sum(each.results_reused for each in counters),
        passes_shared=sum(each.passes_shared for each in counters),
        passes_discarded=sum(each.passes_discarded for each in counters),
        bytes_mapped=sum(each.bytes_mapped for each in counters),
        chunked_calls=sum(each.chunked_calls for each in counters),
    )
