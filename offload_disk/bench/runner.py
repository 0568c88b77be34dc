"""One model in one mode, and how its calls are timed. It runs in a worker, or in a GPU check."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import psutil
import torch
import xxhash

from offload_disk.api import Offload, hook_seconds
from offload_disk.bench import machine
from offload_disk.bench.models import Job, Model
from offload_disk.bench.worker import Worker
from offload_disk.errors import OffloadError
from offload_disk.io import peak_memory

# Every process has these before its first clock starts and its baseline of memory is taken.
_IMPORTS = [
    "accelerate",
    "diffusers.hooks.group_offloading",
    "diffusers.models.unets.unet_2d_condition",
    "diffusers.pipelines.pixart_alpha.pipeline_pixart_sigma",
    "diffusers.pipelines.flux.pipeline_flux",
    "diffusers.pipelines.qwenimage.pipeline_qwenimage",
    "diffusers.pipelines.wan.pipeline_wan",
    "transformers.models.qwen2.modeling_qwen2",
    __name__,
]


@dataclass(frozen=True)
class Setup:
    """What all processes of one run share."""

    model: Model
    device: torch.device
    checkpoint: Path
    scratch: Path  # removed when the run ends
    repeats: int = 1

    @property
    def shards(self) -> list[Path]:
        return sorted(self.checkpoint.rglob("*.safetensors"))

    @property
    def model_bytes(self) -> int:
        return machine.size_of(self.checkpoint)

    @property
    def call_bytes(self) -> int:
        """The weights that one unguided call goes through."""
        return sum(self.model.uses(folder.name) * machine.size_of(folder) for folder in self.checkpoint.iterdir())


@dataclass(frozen=True)
class Mode:
    """A way of holding weights."""

    name: str
    enable: Callable[["Runner"], object] = field(compare=False)
    peer: str = ""  # the package of another offloader
    offloads: bool = True
    options: dict[str, Any] = field(default_factory=dict, compare=False)  # for `enable`
    together: bool = False  # the calls of a job share each read
    prepare: Callable[["Runner"], object] | None = field(default=None, compare=False)  # after loading

    def variant(self, name: str, together: bool = False, **options: Any) -> "Mode":
        return replace(self, name=name, together=together, options=self.options | options)


class Sample(NamedTuple):
    """Times and traffic are those of one job."""

    seconds: float
    disk_bytes: float  # by the kernel's count
    streamed_bytes: float  # by the count of `stats()`
    hook_seconds: float  # for each bind
    peak_rss_bytes: int  # above the imports, since the process started
    digests: dict[Job, str]  # of every output
    enable_seconds: float = 0.0
    written_bytes: int = 0


class Runner:
    def __init__(self, setup: Setup, mode: Mode, folder: Path) -> None:
        self.setup, self.mode, self.folder = setup, mode, folder
        self.modules: dict[str, Any] = {}
        self.target: Any = None
        self.offload: Offload | None = None
        self.latest_output = torch.empty(0)
        self._imports_rss = psutil.Process().memory_info().rss
        self._enable_seconds = self._excused_seconds = 0.0
        self._is_cold = False
        self._turn_seeds: Counter[Job] = Counter()

    @classmethod
    def in_worker(cls, setup: Setup, mode: Mode, folder: Path) -> Worker:
        """Forks of one server pay for the imports once. An accelerator's driver does not survive a fork."""
        preload = _IMPORTS if setup.device.type == "cpu" else ()
        return Worker(mode.name, _warmed_up, cls, setup, mode, folder, preload=preload)

    def load(self, **options: Any) -> None:
        self.modules = self.setup.model.load(self.setup.checkpoint, **options)
        self.target = self.setup.model.assemble(self.modules)
        if self.mode.prepare:
            self.mode.prepare(self)

    def enable(self) -> float:
        self._enable_seconds = machine.seconds_of(self.mode.enable, self)
        if self.mode.peer:
            self.excuse(machine.sync, machine.files_in(self.folder))  # or the kernel would write them in another's turn
            # Or a pipeline's later steps would find the whole model in the page cache, outside any budget.
            for module in self.modules.values():
                module.register_forward_pre_hook(lambda *_: self.excuse(self._evict))
        return self._enable_seconds

    def once(self, job: Job, cold: bool) -> Sample:
        """Time one job. The first is a start: from the end of the imports, with loading and enabling."""
        if is_start := self.target is None:
            files = self.setup.shards + machine.files_in(self.folder)
            (machine.evict if self.mode.offloads else machine.preload)(files)
        self._is_cold, before, started = cold, self._counters(), self._clock()
        if is_start:
            self.load()
            self.enable()
        digests = self.digests([job])
        seconds = self._clock() - started
        gc.collect()  # a dead tensor that still maps the checkpoint would keep it in the page cache
        return self._sample(before, seconds, digests)

    def turn(self, job: Job, cold: bool) -> Sample:
        """Repeat the job until there is enough to trust, each time with new inputs that no kept result can answer.

        A runtime that reads ahead fills its slots while it rests, so its first job is cheaper than the rest. That one
        only leads in, and after it the clock never stops. Another mode's first job counts if it is long.
        """
        if self.mode.offloads and not cold:
            machine.preload(self._files)
        self._is_cold, before, digests = cold, self._counters(), dict[Job, str]()

        def time_next() -> float:
            self._turn_seeds[job] += 1
            started = self._clock()
            digests.update(self.digests([job._replace(seed=self._turn_seeds[job])]))
            return self._clock() - started

        enough, times = 0.05 if self.setup.model.small else 1.0, [time_next()]
        lead_in = int(self.offload is not None or times[0] < enough)
        while sum(times[lead_in:]) < enough:
            times.append(time_next())
        return self._sample(before, mean(times[lead_in:]), digests)

    def output(self, job: Job, **more: Any) -> torch.Tensor:
        calls = [call | more for call in self.setup.model.calls(self.target, job, self.setup.device)]
        if self.offload:
            self._evict()  # our reads pass the cache by, but those of loading do not
        if self.offload and self.mode.together and len(calls) > 1:
            outputs = self.offload.run_many(calls, together=len(calls))
        else:
            outputs = [self.target(**call) for call in calls]
        self.latest_output = torch.cat([output[0] for output in outputs]).cpu()
        return self.latest_output

    def digests(self, jobs: Iterable[Job]) -> dict[Job, str]:
        return {job: self._digest_of(self.output(job)) for job in jobs}

    def excuse(self, chore: Callable[..., object], *arguments: Any) -> None:
        """Stop the clock for a chore. That is only fair to a mode that does not read ahead meanwhile."""
        self._excused_seconds += machine.seconds_of(chore, *arguments)

    @cached_property
    def _files(self) -> list[Path]:
        """Those that a call reads. Most peers read only their own copies."""
        own = machine.files_in(self.folder)
        return own if own and self.mode.peer else self.setup.shards + own

    def _digest_of(self, output: torch.Tensor) -> str:
        """A peer whose output is wrong is still timed, and its row says that the bits differ."""
        if not self.mode.peer and not output.isfinite().all():
            raise OffloadError("an output that is not finite")
        return xxhash.xxh3_64_hexdigest(output.contiguous().view(torch.uint8).numpy().data)

    def _evict(self) -> None:
        if self._is_cold:
            machine.evict(self._files)

    def _clock(self) -> float:
        return time.perf_counter() - self._excused_seconds

    def _counters(self) -> tuple[int, int, float, int]:
        if self.offload is None:
            return machine.disk_bytes(), 0, 0.0, 0
        return machine.disk_bytes(), self.offload.stats().bytes_read, *hook_seconds(self.offload)

    def _sample(self, before: tuple[float, ...], seconds: float, digests: dict[Job, str]) -> Sample:
        """Waits until reading ahead has stopped. Then the counters cover whole calls, and the disk is free."""
        seen: tuple[float, ...] = ()
        while seen != (seen := self._counters()) and self.offload:
            time.sleep(0.1 if seen[0] else 1.0)  # where the kernel keeps no count, only time can tell
        disk, streamed, hooks, binds = (now - then for now, then in zip(seen, before, strict=True))
        return Sample(
            seconds=seconds,
            disk_bytes=disk / len(digests),
            streamed_bytes=streamed / len(digests),
            hook_seconds=hooks / max(1, binds),
            peak_rss_bytes=peak_memory() - self._imports_rss,
            digests=digests,
            enable_seconds=self._enable_seconds,
            written_bytes=machine.size_of(self.folder),
        )


def _warmed_up(kind: type[Runner], setup: Setup, mode: Mode, folder: Path) -> Runner:
    """Pay what every mode pays once, whatever its weights: imports, thread pools and the device's context."""
    for name in _IMPORTS:
        import_module(name)
    for library in ("diffusers", "transformers"):
        logging = import_module(f"{library}.utils.logging")
        logging.disable_progress_bar()
        logging.set_verbosity_error()
    if setup.device.index is not None and setup.device.type != "cpu":
        torch.accelerator.set_device_index(setup.device.index)
    square = torch.ones(256, 256, device=setup.device)
    (square @ square).cpu()
    torch.set_grad_enabled(False)
    gc.freeze()  # a collection would write to every imported object, and a fork pays a page fault for each page
    return kind(setup, mode, folder)
