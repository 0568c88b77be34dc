"""Runs a step's guidance passes on one read.

The pipeline asks for them one after another, so the later ones are guessed, and run in lock-step with the first. A
later pass is a call with the first one's latents. The guess is that each argument which equalled the first pass's in
the last step does so again, and that the others are as they were. A speculative pass's result is handed over only to a
call with the same fingerprints of its arguments and of the model, under the same modes. A speculative pass
advances a copy of the step caches, which the real call adopts if they are still as they were.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Protocol

import torch

from offload_disk.runtime import Proceed
from offload_disk.scheduling.fingerprints import Fingerprint, read_all
from offload_disk.scheduling.lockstep import Lockstep, Wait, Work, Worker
from offload_disk.scheduling.model import CacheStates, SharedModel, call_with
from offload_disk.scheduling.modes import Modes, RandomState
from offload_disk.scheduling.stalls import Stalls
from offload_disk.scheduling.threads import Threads
from offload_disk.scheduling.values import CONTEXT, Arguments, copied, plain_tensors, size_of

_MOST_PASSES = 4
_MOST_KEPT = 256 << 20  # of one pass's own arguments. A prompt is far smaller; a ControlNet's residuals never repeat.
_CREDIT = 3.0  # a wrong guess costs 1
_EARNED = 0.25  # by a right one
_NO_WAIT = "the steps did not wait for weights"
_NO_ROOM = "they do not fit in the device's memory together"

Fingerprints = dict[int | str, Fingerprint]


class Runner(Protocol):
    def run(self, model: SharedModel, work: Work, speculative: Sequence[Work] = ()) -> tuple[Any, list[Worker]]:
        """The call's result, and the ended worker of each speculative one. No workers if it had to run without them."""

    def rest(self) -> None:
        """No speculative passes will come for a while."""


class Solo:
    """Runs the passes of a request that runs alone."""

    def __init__(self) -> None:
        self._threads = Threads()

    def run(self, model: SharedModel, work: Work, speculative: Sequence[Work] = ()) -> tuple[Any, list[Worker]]:
        if not speculative:
            return work.run(), []
        lockstep, modes = Lockstep([model], self._threads), model.modes()

        def run_all() -> tuple[Any, list[Worker]]:
            workers = [lockstep.add(each, modes, lockstep.first.random, Wait.START) for each in speculative]
            lockstep.admit(model, [lockstep.first, *workers], [each.arguments for each in (work, *speculative)])
            result = work.run()
            lockstep.step_out()
            return result, workers

        return lockstep.run(run_all)

    def rest(self) -> None:
        """An idle thread keeps its OpenMP workers, and with more workers than cores small kernels are far slower."""
        self._threads.close()


@dataclass(frozen=True)
class _Pattern:
    """How a later pass differed from the first of its step."""

    names: tuple[int | str, ...]
    own: Arguments
    fingerprints: Fingerprints  # of those
    firsts: dict[int | str, Hashable]  # what the first pass had in their place. A new generation has others.
    why_not: str | None

    def fits(self, first: Fingerprints) -> bool:
        has_all = all(name in first or name in self.own for name in self.names)
        return has_all and all(name in first and first[name].values == known for name, known in self.firsts.items())


@dataclass(frozen=True)
class _Guess:
    pattern: _Pattern
    before: Fingerprints  # of its arguments
    after: Fingerprints  # if the model has written to them, the real call must do that itself
    result: Any
    modes: Modes
    state: Fingerprint
    caches: tuple[CacheStates, CacheStates]  # before and after it


class Passes:
    """Those of one generation after another."""

    def __init__(self, model: SharedModel, runner: Runner) -> None:
        self._model = model
        self._runner = runner
        self._first: Fingerprints | None = None  # of this step's first pass
        self._latents: int | str = 0
        self._patterns: list[_Pattern | None] = []  # of this step's later passes so far
        self._guesses: dict[int, _Guess] = {}  # by their place in that list
        self._credit = _CREDIT
        self._stalls = Stalls(model.offloaded.counters)

    def call(self, proceed: Proceed, arguments: Arguments) -> Any:
        model, always = self._model, self._model.savings.share_passes is True
        if not self._guesses and (self._credit <= 0 or not (always or self._stalls.lately)):
            self.end_generation()
            model.why_apart = model.why_apart or _NO_WAIT
            return self._alone(Work(partial(call_with, proceed, arguments, {}), arguments))
        arguments = arguments | {CONTEXT + name: value for name, value in model.caches.context().items()}
        fingerprints = _fingerprints_of(arguments)
        state = model.fingerprint(look=False) if self._guesses or any(self._patterns) else None
        afters = [each for guess in self._guesses.values() for each in guess.after.values()]
        read_all([*fingerprints.values(), *afters, *([state] if state else [])])
        work = Work(partial(call_with, proceed, arguments, fingerprints), arguments)
        if self._is_later_pass(fingerprints):
            return self._later_pass(work, fingerprints, state)
        if patterns := self._begin_step(arguments, fingerprints):
            fit = len(patterns) < model.offloaded.calls_that_fit
            if state is not None and (always or (self._stalls.last and fit)):
                return self._share(proceed, work, patterns, state)
            model.why_apart = _NO_WAIT if fit else _NO_ROOM
            self._runner.rest()
        return self._alone(work)

    def end_step(self) -> None:
        guesses, self._first, self._guesses = self._guesses, None, {}
        self._discard(len(guesses))

    def end_generation(self) -> None:
        self._patterns = []
        self.end_step()

    def _alone(self, work: Work) -> Any:
        return self._stalls.time(partial(self._runner.run, self._model, work))[0]

    # The first pass

    def _begin_step(self, arguments: Arguments, fingerprints: Fingerprints) -> dict[int, _Pattern]:
        """Returns the later passes to guess, by their place."""
        patterns = self._patterns
        self.end_generation()
        names: list[int | str] = [0, *signature(type(self._model.offloaded.module).forward).parameters]
        latents = next((name for name in names if plain_tensors(arguments.get(name))), None)
        if latents is None:
            return {}
        self._first, self._latents = fingerprints, latents
        if len(patterns) >= _MOST_PASSES or self._credit <= 0:
            return {}
        return {place: pattern for place, pattern in enumerate(patterns) if pattern and pattern.fits(fingerprints)}

    def _share(self, proceed: Proceed, work: Work, patterns: dict[int, _Pattern], state: Fingerprint) -> Any:
        model, why_not = self._model, self._why_not(work.arguments)
        if reason := why_not or next(filter(None, (pattern.why_not for pattern in patterns.values())), None):
            self._explain(reason)
        patterns = {place: pattern for place, pattern in patterns.items() if not (why_not or pattern.why_not)}
        if not patterns:
            return self._alone(work)
        modes, random = model.modes(), RandomState(model.offloaded.device)
        known = {place: self._expected(pattern) for place, pattern in patterns.items()}
        guessed = {at: copied({n: (work.arguments | p.own)[n] for n in p.names}) for at, p in patterns.items()}
        saved = model.caches.fork(_context_of(work.arguments))
        caches = {at: model.caches.fork(_context_of(guessed[at])) for at in patterns}
        speculative = [
            Work(partial(call_with, proceed, own, known[at]), own, model.caches.fork(_context_of(own)))
            for at, own in guessed.items()
        ]
        try:
            run = partial(self._runner.run, model, work, speculative)
            result, workers = self._stalls.time(run, passes=1 + len(speculative))
        except torch.OutOfMemoryError:
            self._give_up(_NO_ROOM)
        else:
            if model.watch.state is None:  # else the passes may have read each other's
                for place, worker in zip(patterns, workers, strict=False):
                    if worker.error is None and worker.random == random:
                        after, advance = _fingerprints_of(guessed[place]), (caches[place], worker.caches)
                        guess = _Guess(patterns[place], known[place], after, worker.result, modes, state, advance)
                        self._guesses[place] = guess
                        continue
                    if isinstance(worker.error, torch.OutOfMemoryError):
                        self._give_up(_NO_ROOM)
                    worker.error = None  # its traceback holds its activations
                    self._discard(1)
                return result
        self._discard(len(speculative))
        random.restore()
        model.caches.swap(saved)
        return self._alone(work)

    def _expected(self, pattern: _Pattern) -> Fingerprints:
        assert self._first is not None
        return {name: (self._first | pattern.fingerprints)[name] for name in pattern.names}

    def _why_not(self, arguments: Arguments) -> str | None:
        model = self._model
        return model.why_not_this_call(arguments) or model.why_not_on_threads() or model.why_not_pure(look=False)

    # The later passes

    def _is_later_pass(self, fingerprints: Fingerprints) -> bool:
        if self._first is None or self._latents not in (now := _values_of(fingerprints)):
            return False
        first = _values_of(self._first)
        return now[self._latents] == first[self._latents] and (len(self._patterns) in self._guesses or now != first)

    def _later_pass(self, work: Work, fingerprints: Fingerprints, state: Fingerprint | None) -> Any:
        model, first = self._model, _values_of(self._first or {})
        if (guess := self._guesses.pop(len(self._patterns), None)) is not None:
            is_same = guess.after == fingerprints and _values_of(guess.before) == _values_of(fingerprints)
            is_same = is_same and guess.modes == model.modes() and guess.state == state
            if is_same and not self._why_not(work.arguments) and model.caches.adopt(*guess.caches):
                model.offloaded.counters.passes_shared += 1
                self._credit = min(self._credit + _EARNED, _CREDIT) if self._credit > 0 else 0
                self._patterns.append(guess.pattern)
                return guess.result
            del guess
            self._discard(1)
        own = {name: value for name, value in work.arguments.items() if fingerprints[name].values != first.get(name)}
        if len(self._patterns) >= _MOST_PASSES - 1 or size_of(own) > _MOST_KEPT:
            self._patterns = [*self._patterns[: _MOST_PASSES - 1], None]
            return self._alone(work)
        why_not, random = self._why_not(work.arguments), RandomState(model.offloaded.device)
        own = dict.fromkeys(own) if why_not else copied(own)
        result = self._alone(work)
        if not why_not and random != RandomState(model.offloaded.device):
            why_not = "it draws random numbers"
        firsts = {name: first[name] for name in own if name in first}
        self._patterns.append(_Pattern(tuple(work.arguments), own, {n: fingerprints[n] for n in own}, firsts, why_not))
        return result

    def _discard(self, count: int) -> None:
        if count:
            self._model.offloaded.counters.passes_discarded += count
            self._credit -= 1
            if self._credit <= 0:
                self._give_up("the later ones could not be foreseen")

    def _give_up(self, reason: str) -> None:
        self._credit = 0
        self._explain(reason)

    def _explain(self, reason: str) -> None:
        name, self._model.why_apart = self._model.name, reason
        self._runner.rest()
        self._model.offloaded.fallbacks.note(
            f"passes of {name}",
            f"Guidance passes of {name} do not share a read: {reason}. share_passes=False ends this warning.",
        )


def _fingerprints_of(arguments: Arguments) -> Fingerprints:
    return {name: Fingerprint(value) for name, value in arguments.items()}


def _context_of(arguments: Arguments) -> dict[str, Any]:
    return {str(name).removeprefix(CONTEXT): item for name, item in arguments.items() if str(name).startswith(CONTEXT)}


def _values_of(fingerprints: Fingerprints) -> dict[int | str, Hashable]:
    return {name: fingerprint.values for name, fingerprint in fingerprints.items()}
