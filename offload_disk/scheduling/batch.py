"""Runs several requests so that their calls into a model share a read.

A request is a worker that waits before it enters a denoiser or an encoder. When all wait, new requests may join, and
those that want the same model go through it in lock-step. All else runs with no other worker in between: a pipeline's
own code, a VAE, a model that keeps state. A request that has changed a model does not wait until it has undone that, so
no other request sees the change.

The outcome is that of a loop over the requests, in the order in which they started. A request that turns out to have
started from other random numbers or another model than it would have in that loop starts again.
"""

import gc
import itertools
import time
import traceback
from collections.abc import Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from offload_disk.errors import OffloadError
from offload_disk.scheduling.batch_size import BatchSize, Together
from offload_disk.scheduling.fingerprints import Fingerprint, read_all
from offload_disk.scheduling.lockstep import Lockstep, Stopped, Wait, Work, Worker, stop_signal
from offload_disk.scheduling.model import SharedModel
from offload_disk.scheduling.modes import Modes, RandomState
from offload_disk.scheduling.passes import Passes
from offload_disk.scheduling.random_order import RandomOrder
from offload_disk.scheduling.requests import Request, RequestQueue
from offload_disk.scheduling.threads import Threads
from offload_disk.scheduling.values import Arguments, size_of


@dataclass(frozen=True)
class _Entry:
    """A call that waits to be admitted."""

    model: SharedModel
    modes: Modes
    inputs: list[Arguments]  # its own, and those of its speculative passes
    speculative: list[Worker]


@dataclass(eq=False)
class _Running:
    """The state that a started request owns. It is the `Runner` of that request's passes."""

    batch: "Batch"
    index: int
    entry: _Entry | None = None
    has_shared: bool = False  # it has run beside another
    last_model: SharedModel | None = None
    used: set[SharedModel] = field(default_factory=set)
    lost: set[SharedModel] = field(default_factory=set)  # those that a later request has changed for good
    guesses: dict[SharedModel, Passes] = field(default_factory=dict)

    def passes(self, model: SharedModel) -> Passes:
        if model not in self.guesses:
            self.guesses[model] = Passes(model, self)
        return self.guesses[model]

    def run(self, model: SharedModel, work: Work, speculative: Sequence[Work] = ()) -> tuple[Any, list[Worker]]:
        return self.batch.call(self, model, work, speculative, may_share=True)

    def run_unshared(self, model: SharedModel, work: Work) -> Any:
        return self.batch.call(self, model, work, (), may_share=False)[0]

    def rest(self) -> None:
        """The threads end with the batch."""


class Batch:
    def __init__(
        self, models: Sequence[SharedModel], queue: RequestQueue, setting: Hashable, together: Together
    ) -> None:
        """`models` are those that may be shared. It takes requests for as long as the next has this setting."""
        self._models, self._queue, self._setting = models, queue, setting
        self._threads = Threads()
        self._lockstep = Lockstep(models, self._threads, self._note_draw)
        self._random = RandomOrder(self._lockstep.first.random)
        self._size = BatchSize(together, models[0].offloaded)
        self._indices = itertools.count()
        self._requests: dict[int, Request] = {}  # the unfinished ones, by their place in the loop
        self._to_restart: set[int] = set()
        self._running: dict[Worker, _Running] = {}
        self._held: dict[int, Any] = {}  # the outcomes that an earlier request's draw could still prove wrong
        self._states: dict[SharedModel, Fingerprint] = {}  # in which the waiting workers left the models
        self._makes_way = False  # for another thread that wants the models, by taking no more requests
        self._is_noted = True  # whether those include what the last admitted calls have changed

    def run(self) -> list[tuple[Request, Any]]:
        """Returns the requests that ended last, with the outcomes that they have yet to hear of."""
        try:
            self._lockstep.run(self._drive)
        except Exception as error:
            for request in self._requests.values() if self._queue.is_open else ():  # no caller would hear of it
                request.finish(error)
            raise
        finally:
            self._threads.close()
        self._random.finish()
        return [(self._requests[index], self._held[index]) for index in sorted(self._held)]

    # A request's thread

    def call(
        self, running: _Running, model: SharedModel, work: Work, speculative: Sequence[Work], may_share: bool
    ) -> tuple[Any, list[Worker]]:
        lockstep, workers = self._lockstep, list[Worker]()
        running.last_model = model
        if model not in self._states:
            return work.run(), workers
        if model in running.lost:
            raise OffloadError(
                f"A later call has changed {model.name} while this one was under way, and has not undone that. "
                "Run such calls with together=1."
            )
        running.used.add(model)
        changed = self._changed(self._models)
        if changed and model.offloaded.settings.is_denoiser:
            explain(model, f"one of them changes {next(iter(changed)).name} while it runs")
        if is_admitted := may_share and not changed and self._may_share(model, work.arguments):
            modes, random = model.modes(), RandomState(model.offloaded.device)
            workers = [lockstep.add(each, modes, random, Wait.ADMISSION) for each in speculative]
            running.entry = _Entry(model, modes, [each.arguments for each in (work, *speculative)], workers)
            lockstep.wait(Wait.ADMISSION)
        self._is_noted = bool(changed)
        try:
            return work.run(), workers
        finally:
            lockstep.step_out()
            if not self._is_noted:  # what the calls themselves have changed, such as a cache of positions, is for all
                self._note_states([model])
            if is_admitted and model.watch.state is not None:
                self._start_again([each.index for each in self._running.values() if each.last_model is model])
                raise Stopped

    def _may_share(self, model: SharedModel, arguments: Arguments) -> bool:
        reason = model.why_not_interleaved() or model.why_not_this_call(arguments, is_real=True)
        if reason and model.offloaded.settings.is_denoiser:
            explain(model, f"{model.name} cannot be shared: {reason}")
        return not reason

    def _changed(self, models: Sequence[SharedModel]) -> dict[SharedModel, Fingerprint]:
        states = {model: model.fingerprint() for model in models}
        read_all(states.values())
        return {model: state for model, state in states.items() if state != self._states.get(model)}

    def _note_states(self, models: Sequence[SharedModel]) -> set[SharedModel]:
        """Returns the models that have changed."""
        self._states |= (changed := self._changed(models))
        self._is_noted = True
        return set(changed)

    def _note_draw(self, worker: Worker) -> None:
        drawer = self._running.get(worker)
        if drawer is None or worker.stopped or self._requests[drawer.index].seeded:
            return
        if wrong := self._random.note(drawer.index, worker.random):
            self._size.stop_sharing()
            self._start_again(wrong)
        for other, running in self._running.items():
            if running.index > drawer.index:
                other.random = worker.random

    def _start_again(self, indices: Sequence[int]) -> None:
        for worker, running in self._running.items():
            if running.index in indices:
                entry, running.entry = running.entry, None
                for each in (worker, *(entry.speculative if entry else ())):
                    self._lockstep.stop(each)
        for index in indices:
            self._random.undo(index)
            if index in self._held:
                del self._held[index]
                self._to_restart.add(index)

    # The serving thread

    def _drive(self) -> None:
        self._note_states(self._models)
        while self._start_requests():
            self._makes_way = self._queue.is_open and any(model.offloaded.lock.waiting for model in self._models)
            for running in self._running.values():
                running.has_shared |= len(self._running) > 1
            entries = {worker: running.entry for worker, running in self._running.items() if running.entry}
            ended = self._admit(entries) if len(entries) == len(self._running) else self._lockstep.wait_for_others()
            if self._size.has_stopped:
                reason = "they draw from torch's global generator as they go (give each call its own generator)"
                explain(self._models[0], reason)
            indices = [self._take_outcome(worker) for worker in ended if worker in self._running]
            if not (self._running or self._to_restart or self._next_may_join()):
                return self._random.settle(float("inf"))
            self._finish(indices)

    def _start_requests(self) -> bool:
        """Returns whether any is running."""
        while len(self._running) < self._size.count and (self._to_restart or self._next_may_join()):
            if self._to_restart:
                self._to_restart.remove(index := min(self._to_restart))
            else:
                self._requests[index := next(self._indices)] = self._queue.take()
            request = self._requests[index]
            run, random = partial(_run_request, request), self._random.before(index)
            worker = self._lockstep.add(Work(run, {}), request.modes, random, Wait.OUTSIDE, rank=index)
            worker.request = self._running[worker] = _Running(self, index)
        return bool(self._running)

    def _next_may_join(self) -> bool:
        request = None if self._makes_way else self._queue.peek()
        if request is None or request.stop.is_set():  # one that was stopped ends at once, and must not hold others up
            return request is not None
        return request.why_alone is None and request.setting == self._setting

    def _admit(self, entries: dict[Worker, _Entry]) -> list[Worker]:
        """Encoders go first, so that a new request catches up. Then the oldest request, until it meets the others."""
        waiting = sorted(entries, key=lambda worker: (entries[worker].model.offloaded.settings.role, worker.rank))
        model, modes = entries[waiting[0]].model, entries[waiting[0]].modes
        workers = [worker for worker in waiting if entries[worker].model is model and entries[worker].modes == modes]
        nbytes = max(size_of(entries[worker].inputs) for worker in workers)
        # A request that has ended may have left something on the model.
        workers = workers[: 1 if model.why_not_interleaved() else self._size.fitting(nbytes)]
        speculative = [each for worker in workers for each in entries[worker].speculative]
        inputs = [each for worker in workers for each in entries.pop(worker).inputs]
        self._lockstep.admit(model, [*workers, *speculative], inputs)
        del inputs
        for worker in workers:
            self._running[worker].entry = None
        idle, start = self._size.idle_seconds(), time.monotonic()
        ended = self._lockstep.wait_for_others()
        if model.offloaded.settings.is_denoiser:
            model.most_together = max(model.most_together, len(workers))
            if self._to_restart or self._next_may_join():
                self._size.learn(len(workers), nbytes, self._size.idle_seconds() - idle, time.monotonic() - start)
        return ended

    def _finish(self, indices: Sequence[int]) -> None:
        if not self._is_noted:  # only speculative passes have ended, and their requests have yet to go on
            return
        oldest = min([*self._to_restart, *(running.index for running in self._running.values())], default=float("inf"))
        for index in sorted(self._held):
            if index < oldest or not self._random.has_drawn(index):
                self._requests.pop(index).finish(self._held.pop(index))
        self._random.settle(oldest)
        if indices and (changed := self._note_states(self._models)):
            affected = [running for running in self._running.values() if running.used & changed]
            self._start_again([running.index for running in affected if running.index > min(indices)])
            for running in affected:
                running.lost |= running.used & changed

    def _take_outcome(self, worker: Worker) -> int:
        running, error, result = self._running.pop(worker), worker.error, worker.result
        worker.result = worker.error = worker.request = None
        for passes in running.guesses.values():
            passes.end_step()
        if worker.stopped:
            self._to_restart.add(running.index)
        elif error is not None and not isinstance(error, Exception | Stopped):
            raise error
        elif _ran_out(error) and running.has_shared and self._size.shrink(len(self._running) + 1):
            self._random.undo(running.index)
            self._to_restart.add(running.index)
            del error
            gc.collect()
        else:
            self._held[running.index] = result if error is None else outcome_of(error)
        return running.index


def explain(model: SharedModel, reason: str) -> None:
    model.offloaded.fallbacks.note("together", f"Calls run one by one, since {reason}. together=1 ends this warning.")


def outcome_of(error: BaseException) -> BaseException:
    """Without the variables in its traceback's frames, since the other requests need that memory."""
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return CancelledError() if isinstance(error, Stopped) else error


def _run_request(request: Request) -> Any:
    stop_signal.set(request.stop)  # the worker has a context of its own
    return request.run(True)


def _ran_out(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, torch.OutOfMemoryError) or _ran_out(error.__cause__))
