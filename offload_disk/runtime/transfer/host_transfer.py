"""A transfer into RAM: the engine's reads and, for a compressed group, the decoding that follows each of them."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import Any

import torch

from offload_disk.codec import Decoding
from offload_disk.errors import OffloadError
from offload_disk.io import Ticket
from offload_disk.runtime.counters import Counters, Track
from offload_disk.runtime.transfer.group import Progress, Transfer
from offload_disk.threads import Latch


@dataclass(eq=False)
class HostTransfer(Transfer):
    image: torch.Tensor | None = None  # receives the stored bytes, from `image_at` on
    image_at: int = 0
    tickets: Sequence[Ticket] = ()  # the reads that nobody has waited for yet

    @property
    def has_arrived(self) -> bool:
        return all(ticket.done() for ticket in self.tickets)

    def wait(self) -> None:
        for ticket in self.tickets:
            ticket.wait()
            self.layout.check_files()

    def cancel(self) -> None:
        for ticket in self.tickets:
            ticket.cancel()
            self.progress = Progress.CANCELLED


@dataclass(eq=False, kw_only=True)
class DecodedTransfer(HostTransfer):
    """The decoder thread calls `run`, which decodes `image` into `slot` wave by wave, as the reads finish."""

    image: torch.Tensor
    slot: torch.Tensor
    decoding: Decoding
    error: BaseException | None = None
    lock: Any = field(default_factory=threading.RLock)  # held while a wave is decoded
    ended: Latch = field(default_factory=Latch)

    @property
    def has_arrived(self) -> bool:
        return self.ended.is_set

    def wait(self) -> None:
        self.ended.wait()
        if self.error is not None:
            raise self.error
        if self.progress is Progress.CANCELLED:
            raise OffloadError(f"The transfer of {self.group.name} was cancelled.")

    def cancel(self) -> None:
        """Returns once neither buffer is touched any more."""
        if self.progress is not Progress.READY:
            self.progress = Progress.CANCELLED
            with self.lock:
                super().cancel()

    def run(self, counters: Counters) -> None:
        try:
            stops = self.layout.host_unpacking.stops if self.tickets else [len(self.image)]
            for wave, ticket in zip_longest(pairwise([0, *stops]), self.tickets):
                if ticket is not None:
                    ticket.wait()
                    self.layout.check_files()
                began = time.monotonic()
                with self.lock:
                    if self.progress is Progress.CANCELLED:
                        return
                    self.decoding.run(self.image, self.slot, *wave)
                counters.add_span(Track.COPY, f"decode {self.group.name}", began, time.monotonic())
        except BaseException as error:
            if self.progress is not Progress.CANCELLED:  # a cancelled read raises too
                self.error = error
        finally:
            self.ended.set()
