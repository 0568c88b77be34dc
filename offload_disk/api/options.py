"""Checks the arguments of `enable_group_offload`, once, and turns them into settings."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offload_disk.errors import ArgumentError
from offload_disk.integrations.pipelines import default_block_modules, default_excluded_inputs, role_of
from offload_disk.io import total_memory
from offload_disk.io.device_memory import DeviceMemory
from offload_disk.plan import Grouping, parse_size
from offload_disk.runtime import Budget, ComponentSettings, SessionSettings
from offload_disk.runtime.transfer import streams
from offload_disk.scheduling import Savings
from offload_disk.store import check_folder

_OFFLOAD_TYPES = ("block_level", "leaf_level")
_IO_BACKENDS = ("auto", "aio", "threads", "gds")
_SWITCHES = (
    "non_blocking",
    "use_stream",
    "record_stream",
    "low_cpu_mem_usage",
    "stage_checkpoint",
    "reuse_results",
    "compress",
)


@dataclass
class Options:
    """The keywords of `enable_group_offload`, as they were given."""

    onload_device: Any = None
    offload_device: Any = "cpu"
    offload_type: Any = "block_level"
    num_blocks_per_group: Any = None
    non_blocking: Any = False
    use_stream: Any = None
    record_stream: Any = False
    low_cpu_mem_usage: Any = False
    offload_to_disk_path: Any = None
    block_modules: Any = None
    exclude_kwargs: Any = None
    exclude_modules: Any = None
    max_device_memory: Any = None
    max_host_memory: Any = None
    max_activation_memory: Any = "auto"
    persistence_threshold: Any = None
    stage_checkpoint: Any = None
    io_backend: Any = "auto"
    reuse_results: Any = True
    share_passes: Any = "auto"
    compress: Any = False

    def __post_init__(self) -> None:
        """What can be checked without a device or a disk."""
        self.offload_type = _choice(
            "offload_type", getattr(self.offload_type, "value", self.offload_type), _OFFLOAD_TYPES
        )
        self.io_backend = _choice("io_backend", self.io_backend, _IO_BACKENDS)
        if str(self.offload_device or "cpu").partition(":")[0] != "cpu":
            raise ArgumentError(f"offload_device must be the CPU, not {self.offload_device!r}.")
        count = self.num_blocks_per_group
        if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 1):
            raise ArgumentError(f"num_blocks_per_group must be a whole number from 1 up, not {count!r}.")
        for name in _SWITCHES:
            if getattr(self, name) not in (None, True, False):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if self.share_passes not in ("auto", True, False):
            raise ArgumentError(f"share_passes must be 'auto', True or False, not {self.share_passes!r}.")
        for name in ("block_modules", "exclude_kwargs", "exclude_modules"):
            setattr(self, name, _names(name, getattr(self, name)))
        threshold = self.persistence_threshold
        if threshold is not None and not (type(threshold) is int and threshold >= 0):
            self.persistence_threshold = parse_size(threshold, None, "persistence_threshold")
        if not isinstance(self.offload_to_disk_path, str | os.PathLike | None):
            raise ArgumentError(f"offload_to_disk_path must be a path, not {self.offload_to_disk_path!r}.")
        for name in ("max_device_memory", "max_host_memory", "max_activation_memory"):
            _budget(name, getattr(self, name), total_memory())

    def settings(self, onload: torch.device) -> SessionSettings:
        if self.io_backend == "gds" and streams.stream_module(onload) is None:
            raise ArgumentError(f"io_backend='gds' reads into GPU memory, but the onload device is {onload}.")
        return SessionSettings(
            device=onload,
            max_device_memory=self.device_budget("max_device_memory", onload),
            max_host_memory=_budget("max_host_memory", self.max_host_memory, total_memory()),
            overlap=self.use_stream is None or bool(self.use_stream),
            pin_residents=not self.low_cpu_mem_usage,
            io_backend=self.io_backend,
        )

    def device_budget(self, name: str, onload: torch.device) -> Budget:
        """One of the budgets of which a share is a share of the onload device's memory."""
        total, value = total_memory(), getattr(self, name)
        if _is_share(value) and (module := streams.stream_module(onload)):
            total = DeviceMemory(onload, module).total()
        return _budget(name, value, total)

    def disk_path(self) -> Path | None:
        """Creates the folder."""
        return check_folder(self.offload_to_disk_path) if self.offload_to_disk_path else None

    def component_settings(self, name: str, model: nn.Module, disk_path: Path | None) -> ComponentSettings:
        """`name` is the model's in its pipeline, or empty."""
        blocks = default_block_modules(model) if self.block_modules is None else self.block_modules
        inputs = default_excluded_inputs(model) if self.exclude_kwargs is None else self.exclude_kwargs
        return ComponentSettings(
            name=name or type(model).__name__,
            grouping=Grouping(self.offload_type, self.num_blocks_per_group, blocks),
            role=role_of(model, name),
            disk_path=disk_path,
            persistence_threshold=self.persistence_threshold,
            stage_checkpoint=self.stage_checkpoint,
            exclude_kwargs=frozenset(inputs),
            exclude_modules=() if name else self.exclude_modules or (),
            compress=bool(self.compress),
        )

    def savings(self, schedules: Callable[[], Sequence[torch.Tensor]]) -> Savings:
        share_passes = self.share_passes if self.share_passes == "auto" else bool(self.share_passes)
        return Savings(self.reuse_results is None or bool(self.reuse_results), share_passes, schedules)


KEYWORDS = tuple(field.name for field in fields(Options))


def parse_options(keywords: dict[str, Any]) -> Options:
    if unknown := [name for name in keywords if name not in KEYWORDS]:
        raise ArgumentError(f"Unknown argument {unknown[0]!r}. The arguments are: {', '.join(KEYWORDS)}.")
    return Options(**keywords)


def check_options(**keywords: Any) -> None:
    """Raise what `enable_group_offload` would raise for these arguments, before any model is loaded."""
    options = parse_options(keywords)
    options.settings(resolve_device(options.onload_device))
    options.disk_path()


def resolve_device(value: Any) -> torch.device:
    """The onload device, with its index. Unset, the current accelerator, else the CPU."""
    if value is None:
        value = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    named = _parse_device(value)
    if named.type == "cpu":
        return torch.device("cpu")
    if named.type == "meta":
        raise ArgumentError("onload_device cannot be the meta device, which computes nothing.")
    try:
        return torch.empty(0, device=named).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0].partition(". ")[0]
        raise ArgumentError(f"onload_device {str(named)!r} is not available: {reason}") from error


def _parse_device(value: Any) -> torch.device:
    try:
        return torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"onload_device must be a device such as 'cuda', 'cuda:1' or 'cpu', not {value!r}."
        ) from error


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return str(value)


def _names(name: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        raise ArgumentError(f"{name} must be a name or a list of names, not {value!r}.")
    return names


def _is_share(value: Any) -> bool:
    return isinstance(value, str) and "%" in value


def _budget(name: str, value: Any, total: int) -> Budget:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return None if value is None else parse_size(value, total, name)
