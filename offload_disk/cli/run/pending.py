"""Collects the results of a rank's jobs, and saves each output as soon as its last job is finished."""

from collections.abc import Sequence

from tqdm import tqdm

from offload_disk.generation.metadata import Result
from offload_disk.generation.outputs import Output
from offload_disk.generation.request import Job


class PendingOutputs:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self._outputs = outputs
        self._output_of = {job: output for output in outputs for job in output.jobs}
        self._results: dict[Job, list[Result]] = {}  # of the outputs that are not saved yet

    def resume(self) -> list[Job]:
        """Take up the cells that an earlier run has kept. Returns the jobs that remain to be run."""
        remaining = []
        for output in self._outputs:
            kept = output.cells.load() if output.cells else {}
            remaining += [job for job in output.jobs if job not in kept]
            if kept:
                tqdm.write(f"{len(kept)} of {len(output.jobs)} generations of the grid are finished already.")
                self._results |= kept
                self._save_if_complete(output)
        return remaining

    def add(self, job: Job, results: list[Result]) -> None:
        output = self._output_of[job]
        self._results[job] = results
        if output.cells is not None:
            output.cells.keep(results)  # the last one too, since saving the grid can still fail
        self._save_if_complete(output)

    def close(self) -> None:
        """Tell the user where the cells of each unfinished grid are."""
        for output in self._outputs:
            if output.cells is not None and output.cells.folder.is_dir() and self._results.keys() & output.jobs:
                tqdm.write(f"The grid's finished cells are in {output.cells.folder}. A rerun goes on from them.")

    def _save_if_complete(self, output: Output) -> None:
        if all(job in self._results for job in output.jobs):
            for file in output.save([result for job in output.jobs for result in self._results[job]]):
                tqdm.write(f"Saved {file}")
            for job in output.jobs:
                del self._results[job]
