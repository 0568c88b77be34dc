"""A group's byte ranges, and one copy of them in flight."""

from dataclasses import dataclass
from enum import Enum, auto

from offload_disk.plan import Tier
from offload_disk.runtime.transfer.ring import Views
from offload_disk.store.group_layout import GroupLayout


@dataclass(frozen=True, eq=False)
class TransferGroup:
    """Extents that are transferred together: a planned group's, or one weight that is read outside its `forward`."""

    name: str
    layout: GroupLayout
    tier: Tier
    outer_at: int | None = None  # its place in the ring's outer area, if it stays bound while other groups run
    restart: bool = False  # it always begins a new slot; one group of each component does
    planned: bool = True  # False for a single weight, which may take memory outside the plan without a warning
    packed: bool = False  # it stays compressed on the onload device, and is decoded into a slot for each use


class Progress(Enum):
    UNDER_WAY = auto()  # being read and copied, or waiting for a slot
    READY = auto()  # it has `views`
    CANCELLED = auto()
    FAILED = auto()


@dataclass(eq=False)
class Transfer:
    """One group on its way into a slot, and in that slot until it is retired."""

    group: TransferGroup
    progress: Progress = Progress.UNDER_WAY
    users: int = 0  # frames that use it now, and predicted uses. The prefetcher counts them.
    at: int | None = None  # its range of the ring
    views: Views | None = None
    first_read: bool = False  # it brings the group from disk to the memory where that stays

    @property
    def layout(self) -> GroupLayout:
        return self.group.layout

    @property
    def has_arrived(self) -> bool:
        """Whether the host can wait for it without blocking."""
        return True

    def cancel(self) -> None:
        """Drop the work that has not started. Safe in any state, and more than once."""
