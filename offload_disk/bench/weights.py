"""`bench weights`: what it costs to spill, change and convert weights."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from offload_disk.api import Offload, low_memory_loading, store_counts
from offload_disk.bench import floor, machine
from offload_disk.bench.choices import FEWEST_TOKENS
from offload_disk.bench.models import Job
from offload_disk.bench.modes import OURS
from offload_disk.bench.report import Report, Samples
from offload_disk.bench.runner import Runner, Setup
from offload_disk.errors import OffloadError
from offload_disk.io import File

_UPDATED = 200
_LORA_RANK = 16
_STEP = Job(FEWEST_TOKENS)
_Figures = dict[str, float]


def measure_weights(setup: Setup, report: Report) -> None:
    def change(name: str, method: Callable[[Any], _Figures], limit: float, keep: bool = False) -> _Figures:
        figures = _run(setup, method, keep)
        columns = ("seconds", "anonymous_bytes", "written_bytes")
        report.add("changes", {"change": name} | {column: figures[column] for column in columns})
        share = figures["anonymous_bytes"] / setup.model_bytes
        report.at_most(f"anonymous memory of {name} / model", share, limit, "share")
        return figures

    _compare_writers(setup, report)
    update = _run(setup, _Changer.update_smallest)
    report.at_most(f"files written by an update of {_UPDATED} weights", update["files"], 1, "count")
    report.at_most(f"syncs in an update of {_UPDATED} weights", update["syncs"], 1, "count")
    if find_spec("peft"):
        reads = change("fuse_lora and a step", _Changer.fuse_lora, 0.30)["reads"]
        report.at_most("read in a step, with an unfused LoRA / without", reads, 1)
    else:
        report.note("LoRA was not measured: it needs peft.")
    change("load_state_dict and a step", _Changer.load_other_weights, 0.30)
    change("first load as bf16", _Changer.load_narrowed, 0.15, keep=True)
    seconds = change("second load as bf16", _Changer.load_narrowed, 0.15)["seconds"]
    report.at_most("second load as bf16", seconds, 2, "seconds")


def _run(setup: Setup, method: Callable[[Any], _Figures], keep: bool = False) -> _Figures:
    """In a fresh process, whose anonymous memory is sampled. With `keep`, the next one finds this one's files."""
    (folder := setup.scratch / "weights").mkdir(exist_ok=True)
    with _Changer.in_worker(setup, OURS, folder) as worker:
        memory = [worker.process.memory_info()]
        figures = worker.call(method, watch=lambda: memory.append(worker.process.memory_info()))
        sizes = [each.rss - each.shared for each in (*memory, worker.process.memory_info())]
    if not keep:
        shutil.rmtree(folder)
    return figures | {"anonymous_bytes": max(sizes) - sizes[0]}


def _compare_writers(setup: Setup, report: Report) -> None:
    speeds: dict[str, list[float]] = defaultdict(list)
    for number in range(setup.repeats):
        with File(path := setup.scratch / "fio", "w") as file:
            file.allocate(setup.model_bytes)
            file.truncate(setup.model_bytes)
        if speed := floor.fio_pass([path], write=True):
            speeds["fio"].append(speed)
        path.unlink()
        speeds["save_file + fsync"].append(_run(setup, _Changer.save_and_sync)["speed"])
        speeds["offload-disk"].append(_run(setup, _Changer.spill, keep=number == 0)["speed"])
        if number == 0:
            report.at_most("written by a second run", _run(setup, _Changer.spill)["written_bytes"], 0, "bytes")
    report.tables["spill"] = [{"writer": writer, "speed": Samples(samples)} for writer, samples in speeds.items()]
    for writer, least in (("save_file + fsync", 2.5), ("fio", 0.85)):
        if speeds[writer]:
            report.at_least(f"spill speed / {writer}", median(speeds["offload-disk"]) / median(speeds[writer]), least)


class _Changer(Runner):
    """Each public method loads the model, does one thing to it, and returns its figures."""

    offload: Offload

    def spill(self) -> _Figures:
        self._load_into_memory()
        seconds, written = self.enable(), self.offload.stats().bytes_written
        return {"speed": written / seconds, "written_bytes": written}

    def save_and_sync(self) -> _Figures:
        self._load_into_memory()
        path = self.folder / "weights.safetensors"
        seconds = machine.seconds_of(save_file, self.target.state_dict(), path)
        return {"speed": self.setup.model_bytes / (seconds + machine.seconds_of(machine.sync, [path]))}

    def update_smallest(self) -> _Figures:
        self.load()
        self.enable()
        weights = sorted(self.target.named_parameters(), key=lambda item: item[1].numel())[:_UPDATED]
        values = {name: torch.randn(weight.shape) / 100 for name, weight in weights}
        files, syncs = store_counts(self.offload)
        self.offload.update(values)
        files_after, syncs_after = store_counts(self.offload)
        self._expect(values)
        return {"files": files_after - files, "syncs": syncs_after - syncs}

    def fuse_lora(self) -> _Figures:
        """An adapter on every linear layer of every block, so that fusing rewrites nearly the whole model."""
        without, adapter = self._step_reads(), {}
        for name, layer in self.target.named_modules():
            if isinstance(layer, torch.nn.Linear) and "blocks." in name:
                adapter[f"{name}.lora_A.weight"] = torch.randn(_LORA_RANK, layer.in_features) / 100
                adapter[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, _LORA_RANK) / 100
        self.target.load_lora_adapter(adapter, prefix=None)
        return {"reads": self._step_reads() / without} | self._time_change(self.target.fuse_lora)

    def load_other_weights(self) -> _Figures:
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

    def load_narrowed(self) -> _Figures:
        def files() -> set[tuple[int, int]]:  # a file that was written again has another inode
            return {(status.st_ino, status.st_size) for status in map(Path.stat, machine.files_in(self.folder))}

        before = files()
        machine.evict(self.setup.shards + machine.files_in(self.folder))
        with low_memory_loading(self.folder):
            seconds = machine.seconds_of(lambda: self.load(dtype=torch.bfloat16))
        return {"seconds": seconds + self.enable(), "written_bytes": sum(size for _, size in files() - before)}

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

    def _time_change(self, change: Callable[..., object], *arguments: Any) -> _Figures:
        """A change may be written as late as the next step, so that step belongs to its cost."""
        seconds = machine.seconds_of(change, *arguments) + machine.seconds_of(self.output, _STEP)
        return {"seconds": seconds, "written_bytes": self.offload.stats().bytes_written}

    def _expect(self, values: dict[str, torch.Tensor]) -> None:
        for name, value in values.items():
            if not torch.equal(self.offload.get(name).cpu(), value):
                raise OffloadError(f"a lost write to {name}")
