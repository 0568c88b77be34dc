"""What the planner is given, and the parts of what it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from torch import nn

from offload_disk.alignment import BLOCK


class Tier(Enum):
    """Where a group rests between uses."""

    PERSISTED = "persisted"  # plain tensors on the onload device, with no hook
    DEVICE = "device"  # resident on an accelerator
    HOST = "host"  # resident in RAM
    DISK = "disk"
    ROWS = "rows"  # an embedding table that is never loaded whole: its rows are looked up on disk


@dataclass(frozen=True)
class Grouping:
    """diffusers' arguments that say how to cut a model into groups."""

    offload_type: str = "block_level"
    num_blocks_per_group: int | None = None
    block_modules: tuple[str, ...] = ()


class Reused(NamedTuple):
    """The results that are kept of a model's layers, so that a step does not read them, and of its whole calls."""

    layers: frozenset[str] = frozenset()  # their paths
    result_bytes: int = 0  # of the layers, on the onload device
    output_bytes: int = 0  # of whole calls, in RAM

    @staticmethod
    def is_worth_it(result_bytes: int, weight_bytes: int) -> bool:
        """For one layer, given its results for one prompt."""
        return 4 * result_bytes <= weight_bytes


@dataclass(frozen=True)
class Model:
    """One component, as the planner sees it. Only the module's structure is read, so it may be on `meta`."""

    name: str
    module: nn.Module
    grouping: Grouping
    uses: float  # calls per generation
    persistence_threshold: int | None
    sizes: Mapping[str, int]  # the stored bytes of every weight that can stream, under each of its names
    ties: Mapping[str, str] = field(default_factory=dict)  # a tied name -> its first name
    reused: Reused = field(default_factory=Reused)
    favoured: frozenset[str] = frozenset()  # the paths of modules that run in a loop now, and get memory first


@dataclass(frozen=True)
class Member:
    """Weights that are bound for the length of one module's `forward`."""

    module: str  # "" is the root
    weights: tuple[str, ...]


@dataclass(frozen=True)
class Group:
    """Weights that travel together."""

    component: str
    name: str
    members: tuple[Member, ...]
    nbytes: int
    outer: bool = False  # a parent's own weights: other groups run while this one is bound
    table: bool = False  # only the weight of an embedding, whose rows can be looked up one by one
    tied_bytes: int = 0  # of `nbytes`, those that are in another group too, under their first name
    reused: bool = False  # one layer that is read once in a generation, and not in each step


class Footprint(NamedTuple):
    """The bytes that a group takes, padding included."""

    slot: int  # on the onload device
    host: int  # when resident in RAM
    packed: int = 0  # when it rests compressed on the onload device; 0 if it is not compressed


@dataclass(frozen=True)
class Limits:
    """The budgets in bytes. `None` means slots only, and no residents. On the CPU only `host` counts."""

    on_cpu: bool
    device: int | None
    host: int | None
    overlap: bool = True  # False: one slot
    fixed_device: int = 0  # already spent, on adapters and non-persistent buffers
    fixed_host: int = 0
    soft_host: bool = False  # the user did not type this budget: below the least, plan the least instead of raising
    soft_device: bool = False
    staging_on_device: bool = False  # the engine reads straight to the device
    read_unit: int = BLOCK  # the least that a direct read takes, which a staging chunk must hold


@dataclass(frozen=True)
class PlacedGroup:
    """A group and its tier."""

    group: Group
    tier: Tier
    density: float = 1.0  # its bytes for each unit of compute, where 1 is typical of its model
    packed: bool = False  # it rests compressed on the onload device, and is decoded into a slot for each use

    @property
    def name(self) -> str:
        return self.group.name

    @property
    def nbytes(self) -> int:
        return self.group.nbytes

    @property
    def component(self) -> str:
        return self.group.component
