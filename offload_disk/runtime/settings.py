"""The runtime's inputs: the settings of a session and of a component, and the conventions of the model libraries."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from torch import nn

from offload_disk.plan import Grouping

Budget = int | Literal["auto"] | None
_TYPICAL_STEPS = 30


class Role(IntEnum):
    """What a model does in a generation. The roles run in this order."""

    ENCODER = 0
    DENOISER = 1
    DECODER = 2
    POSTPROCESSOR = 3

    @property
    def calls_per_generation(self) -> int:
        """A guess, by which the plan decides which model gets memory first."""
        return _TYPICAL_STEPS if self is Role.DENOISER else 1


@dataclass(frozen=True)
class SessionSettings:
    """What all the components of a session share."""

    device: torch.device
    max_device_memory: Budget = None
    max_host_memory: Budget = None
    overlap: bool = True
    pin_residents: bool = True
    io_backend: str = "auto"


@dataclass(frozen=True)
class ComponentSettings:
    name: str
    grouping: Grouping
    role: Role
    disk_path: Path | None = None
    persistence_threshold: int | None = None
    stage_checkpoint: bool | None = None
    exclude_kwargs: frozenset[str] = frozenset()
    exclude_modules: tuple[str, ...] = ()
    compress: bool = False

    @property
    def is_denoiser(self) -> bool:
        return self.role is Role.DENOISER

    @property
    def is_encoder(self) -> bool:
        return self.role is Role.ENCODER


class Conventions(Protocol):
    """What the runtime must know of the libraries that built a model."""

    def check(self, root: nn.Module) -> None:
        """Raise if the model cannot be offloaded as it is."""

    def label(self, root: nn.Module) -> str:
        """The name under which a person would look for this model's spill files."""

    def checkpoint_paths(self, root: nn.Module) -> list[Path]:
        """Files or folders that the weights may have come from."""

    def forward_places(self, module: nn.Module) -> list[tuple[dict[str, Any], str]]:
        """The dictionaries and keys that hold the module's chain of `forward` wrappers, innermost first."""

    def adapters(self, root: nn.Module) -> Mapping[int, bool]:
        """The `id` of each adapter weight, and whether that adapter is active."""

    def stored_name(self, name: str) -> str:
        """A weight's name in spill files. Adapters must not change it, or an earlier run's file would not be found."""

    def state_reader(self, root: nn.Module) -> Callable[[], Hashable]:
        """A cheap function whose result changes whenever that of `check` or `adapters` may."""

    def knows(self, tensor_class: type) -> bool:
        """Whether a tensor subclass keeps all its bytes in its data, its inner tensors or its `quantizer_tensors`."""

    def quantizer_tensors(self, module: nn.Module, weight: torch.Tensor) -> Iterable[tuple[dict[str, Any], str]]:
        """Where a quantized weight's scales and aliases are kept."""
