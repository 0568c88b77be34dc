"""`bench weights`: what it costs to spill, change and convert weights."""

import tempfile
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from offload_disk.api import Offload, low_memory_loading, store_counts
from offload_disk.bench import machine
from offload_disk.bench.choices import FEWEST_TOKENS
from offload_disk.bench.floor import fio_write_speed
from offload_disk.bench.models import Job
from offload_disk.bench.modes import OURS
from offload_disk.bench.report import Report, Samples, Target
from offload_disk.bench.runner import Runner, Setup
from offload_disk.errors import OffloadError

_UPDATED = 200
_LORA_RANK = 16
_STEP = Job(FEWEST_TOKENS)
_OURS, _SAVE_FILE, _FIO = "offload-disk", "save_file + fsync", "fio"


def measure_weights(setup: Setup, report: Report) -> None:
    """Each figure has a fresh process."""
    _compare_writers(setup, report)
    with _folder(setup) as folder, _Changer.in_worker(setup, OURS, Path(folder)) as worker:
        files, syncs = worker.call(_Changer.update_smallest)
    report.at_most(f"files written by an update of {_UPDATED} weights", files, 1, "count")
    report.at_most(f"syncs in an update of {_UPDATED} weights", syncs, 1, "count")

    report.tables["changes"] = []
    if find_spec("peft"):
        with _folder(setup) as folder:
            reads = _watch(setup, report, folder, "fuse_lora and a step", _Changer.fuse_lora, 0.30)["reads"]
        report.at_most("read in a step, with an unfused LoRA / without", reads, 1)
    else:
        report.note("LoRA was not measured: it needs peft.")
    with _folder(setup) as folder:
        _watch(setup, report, folder, "load_state_dict and a step", _Changer.load_other_weights, 0.30)
    with _folder(setup) as folder:
        for name in ("first load as bf16", "second load as bf16"):
            seconds = _watch(setup, report, folder, name, _Changer.load_narrowed, 0.15)["seconds"]
    report.at_most(name, seconds, 2, "seconds")


def _folder(setup: Setup) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir=setup.scratch)


def _watch(setup: Setup, report: Report, folder: str, name: str, change: Callable[..., Any], limit: float) -> Any:
    with _Changer.in_worker(setup, OURS, Path(folder)) as worker:
        imports = worker.anonymous_bytes()
        figures, peak = worker.watch(change)
    measured = {"seconds": figures["seconds"], "anonymous_bytes": peak - imports, "written_bytes": figures["written"]}
    report.tables["changes"].append({"change": name} | measured)
    report.at_most(f"anonymous memory of {name} / model", (peak - imports) / setup.model_bytes, limit, "share")
    return figures


def _compare_writers(setup: Setup, report: Report) -> None:
    def write(folder: str, method: Callable[..., tuple[float, int]]) -> tuple[float, int]:
        with _Changer.in_worker(setup, OURS, Path(folder)) as worker:
            return worker.call(method)

    speeds: dict[str, list[float]] = defaultdict(list)
    for number in range(setup.repeats):
        if speed := fio_write_speed(setup.scratch / "fio", setup.model_bytes):
            speeds[_FIO].append(speed)
        for writer, method in ((_SAVE_FILE, _Changer.save_and_sync), (_OURS, _Changer.spill)):
            with _folder(setup) as folder:
                seconds, written = write(folder, method)
                speeds[writer].append(written / seconds)
                if writer == _OURS and number == 0:
                    report.at_most("written by a second run", write(folder, method)[1], 0, "bytes")

    report.tables["spill"] = [{"writer": writer, "speed": Samples(samples)} for writer, samples in speeds.items()]
    ratios = {writer: median(speeds[_OURS]) / median(speeds[writer]) for writer in (_SAVE_FILE, _FIO) if speeds[writer]}
    met = ratios[_SAVE_FILE] >= 2.5 or ratios.get(_FIO, 0) >= 0.85
    measured = ", ".join(f"{ratio:.2f}" for ratio in ratios.values())
    case = f"spill speed / {', '.join(ratios)}"
    report.targets.append(Target(case, ratios[_SAVE_FILE], measured, ">= 2.5, or fio >= 0.85", met))


class _Changer(Runner):
    """Each public method loads the model, does one thing to it, and returns its figures."""

    offload: Offload

    def spill(self) -> tuple[float, int]:
        self._load_into_memory()
        return self.enable(), self.offload.stats().bytes_written

    def save_and_sync(self) -> tuple[float, int]:
        self._load_into_memory()
        path = self.folder / "weights.safetensors"
        seconds = machine.seconds_of(save_file, self.target.state_dict(), path)
        return seconds + machine.seconds_of(machine.sync, [path]), self.setup.model_bytes

    def update_smallest(self) -> tuple[int, int]:
        """Returns how many files that wrote, and how many syncs it made."""
        self.load()
        self.enable()
        weights = sorted(self.target.named_parameters(), key=lambda item: item[1].numel())[:_UPDATED]
        values = {name: torch.randn(weight.shape) / 100 for name, weight in weights}
        files, syncs = store_counts(self.offload)
        self.offload.update(values)
        files_after, syncs_after = store_counts(self.offload)
        self._expect(values)
        return files_after - files, syncs_after - syncs

    def fuse_lora(self) -> dict[str, float]:
        """An adapter on every linear layer of every block, so that fusing rewrites nearly the whole model."""
        without, adapter = self._step_reads(), {}
        for name, layer in self.target.named_modules():
            if isinstance(layer, torch.nn.Linear) and "blocks." in name:
                adapter[f"{name}.lora_A.weight"] = torch.randn(_LORA_RANK, layer.in_features) / 100
                adapter[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, _LORA_RANK) / 100
        self.target.load_lora_adapter(adapter, prefix=None)
        return {"reads": self._step_reads() / without} | self._time_change(self.target.fuse_lora)

    def load_other_weights(self) -> dict[str, float]:
        """`load_state_dict` from mapped files, with each weight given the value of the next one of its shape."""
        self.load()
        self.enable()
        saved = {name: value for shard in self.setup.shards for name, value in load_file(shard).items()}
        alike = defaultdict(list)
        for name, value in saved.items():
            alike[value.shape].append(name)
        state = {a: saved[b] for names in alike.values() for a, b in zip(names, names[1:] + names[:1], strict=True)}
        figures = self._time_change(self.target.load_state_dict, state)
        self._expect({names[0]: state[names[0]] for names in alike.values()})
        return figures

    def load_narrowed(self) -> dict[str, float]:
        def files() -> set[tuple[int, int]]:  # a file that was written again has another inode
            return {(status.st_ino, status.st_size) for status in map(Path.stat, machine.files_in(self.folder))}

        before = files()
        machine.evict(self.setup.shards + machine.files_in(self.folder))
        with low_memory_loading(self.folder):
            seconds = machine.seconds_of(lambda: self.load(dtype=torch.bfloat16))
        return {"seconds": seconds + self.enable(), "written": sum(size for _, size in files() - before)}

    def _load_into_memory(self) -> None:
        """Give the model weights that are in no file."""
        machine.preload(self.setup.shards)
        self.load()
        for weight in self.target.parameters():
            weight.data = weight.data.clone()

    def _step_reads(self) -> float:
        """The bytes that one step reads, after another has put the prefetcher in its steady state."""
        self.once(_STEP, cold=False)
        return self.once(_STEP._replace(seed=1), cold=False).streamed_bytes

    def _time_change(self, change: Callable[..., object], *arguments: Any) -> dict[str, float]:
        """A change may be written as late as the next step, so that step belongs to its cost."""
        seconds = machine.seconds_of(change, *arguments) + machine.seconds_of(self.output, _STEP)
        return {"seconds": seconds, "written": self.offload.stats().bytes_written}

    def _expect(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            if not torch.equal(self.offload.get(name).cpu(), value):
                raise OffloadError(f"a lost write to {name}")
