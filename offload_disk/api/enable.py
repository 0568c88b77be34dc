"""`enable_group_offload`: wires models to a session."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from offload_disk.activations.chunking import Chunking
from offload_disk.api.handle import Offload, offload_of
from offload_disk.api.options import Options, resolve_device
from offload_disk.errors import ArgumentError
from offload_disk.integrations import chunking, libraries
from offload_disk.integrations.conventions import LibraryConventions
from offload_disk.integrations.pipelines import is_pipeline, models_of, schedules_of
from offload_disk.io.profile import first_tuned
from offload_disk.locks import fork_safe_lock
from offload_disk.runtime import OffloadedModel, Session
from offload_disk.scheduling import Router
from offload_disk.store import default_folder

_enabling = fork_safe_lock()


def enable_group_offload(
    target: Any,
    onload_device: torch.device | str | int | None = None,
    *,
    offload_device: torch.device | str = "cpu",
    offload_type: str = "block_level",
    num_blocks_per_group: int | None = None,
    non_blocking: bool = False,
    use_stream: bool | None = None,
    record_stream: bool = False,
    low_cpu_mem_usage: bool = False,
    offload_to_disk_path: str | os.PathLike[str] | None = None,
    block_modules: str | Sequence[str] | None = None,
    exclude_kwargs: str | Sequence[str] | None = None,
    exclude_modules: str | Sequence[str] | None = None,
    max_device_memory: int | str | None = None,
    max_host_memory: int | str | None = None,
    max_activation_memory: int | str | None = "auto",
    persistence_threshold: int | str | None = None,
    stage_checkpoint: bool | None = None,
    io_backend: str = "auto",
    reuse_results: bool = True,
    share_passes: bool | Literal["auto"] = "auto",
    compress: bool = False,
) -> Offload:
    """Stream the weights of a pipeline or a module to `onload_device`, group by group.

    diffusers' arguments keep their meaning. Enabling again plans anew and returns the same handle. If this raises,
    the model is as it was (after Ctrl-C, either that or offloaded).

    Args:
        target: A diffusers pipeline, classic or modular, or any `nn.Module`.
        onload_device: Where the model computes. Unset: the current accelerator, else the CPU.
        offload_device: Must be the CPU.
        offload_type: "block_level" or "leaf_level".
        num_blocks_per_group: Unset: one, and large blocks may be split.
        non_blocking: Accepted; events fence every slot.
        use_stream: False keeps one device slot instead of two. Disk reads still run ahead.
        record_stream: Accepted; events fence every slot.
        low_cpu_mem_usage: Pin the slots only, not the weights that are kept in RAM.
        offload_to_disk_path: The folder for weights that are in no checkpoint. Unset: the user's cache folder.
        block_modules: Children to look into for blocks.
        exclude_kwargs: Inputs that are not moved to the device. Unset: the model's `_skip_keys`.
        exclude_modules: Components (of a lone module: submodules) that move to the device and stay there.
        max_device_memory: Bytes, a size such as "6GB" or "60%", or "auto". Unset: slots only.
        max_host_memory: Likewise. Unset: slots only if a disk path is given, else all that fits.
        max_activation_memory: What a call's activations may take on the onload device. A call that needs more is
            computed in chunks. "auto": what the weights can leave. None: never.
        persistence_threshold: Groups under this many bytes stay on the device. 0 streams everything.
        stage_checkpoint: Copy unchanged weights to the spill folder too. Unset: only from a much slower drive.
        io_backend: "auto", "aio", "threads" or "gds".
        reuse_results: Keep the results of layers and text encoders whose inputs repeat, and skip their weights.
        share_passes: Run a step's guidance passes on one read. "auto": while the step waits for weights.
        compress: Keep bf16 weights losslessly compressed in every tier. Writes a compressed copy, once.
    """
    keywords = {name: value for name, value in locals().items() if name != "target"}
    return enable(target, Options(**keywords))


def enable(target: Any, options: Options, shared: Session | None = None) -> Offload:
    """`shared` is a session to join, unless the models have one already."""
    models = models_of(target)
    excluded = {id(model): model for name, model in models.items() if name in (options.exclude_modules or ())}
    chosen = {model: name for name, model in reversed(models.items()) if id(model) not in excluded}
    if not models:
        raise ArgumentError(f"{type(target).__name__} has no models. Load its components first.")
    settings = options.settings(resolve_device(options.onload_device))
    activations = options.device_budget("max_activation_memory", settings.device)
    conventions = LibraryConventions()
    with _enabling:
        known = {model: offloaded for model in models.values() if (offloaded := OffloadedModel.of(model))}
        for offloaded in known.values():
            component = offloaded.component
            component.require_open()
            if component.table.device != settings.device:
                raise ArgumentError(
                    f"{component.settings.name} is already offloaded for {component.table.device}. "
                    f"Call close(restore=True) before offloading it for {settings.device}."
                )
        for model in chosen:
            conventions.check(model)
        disk_path = options.disk_path()
        session = next((known[model].session for model in chosen if model in known), shared)
        if session is None:
            checkpoints = [path for model in chosen for path in conventions.checkpoint_paths(model)[:1]]
            session = Session(settings, first_tuned([disk_path, *checkpoints, default_folder()]))
        joining = {}
        for model, name in reversed(chosen.items()):
            own = options.component_settings(name, model, disk_path)
            offloaded = known.get(model) or OffloadedModel(model, own, session, conventions)
            joining[offloaded] = own
        try:
            with _moved([model for model in excluded.values() if model not in known], settings.device):
                session.configure(settings, joining)
        finally:
            session.close_if_empty()
        for offloaded in joining:
            with session.lock.take():
                Router(offloaded, options.savings(partial(_schedules, offloaded.pipelines)), libraries)
                Chunking(offloaded, activations, chunking)
        for model in excluded.values():
            if model in known:
                known[model].session.remove([known[model]], restore=True)
                model.to(settings.device)
        handle = offload_of(target) or Offload(target, session)
        for offloaded in joining if is_pipeline(target) else ():
            offloaded.pipelines.add(handle)
        return handle


def _schedules(handles: Iterable[Offload]) -> list[torch.Tensor]:
    return schedules_of(handle._target for handle in handles)


@contextmanager
def _moved(models: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Move the models to `device`, and back if that or the block fails."""
    origins = {model: weight.device for model in models for weight in list(model.parameters())[:1]}
    try:
        for model in models:
            if origins.get(model) != device:
                model.to(device)
        yield
    except BaseException:
        for model, origin in origins.items():
            if origin != device:
                model.to(origin)
        raise
