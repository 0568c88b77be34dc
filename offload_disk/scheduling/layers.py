"""Precomputes a denoiser's layers that never see the latents, so that later steps need not read their weights.

A result is kept under the fingerprint of the layer's input, its weights, its settings and torch's modes, and is used
only for that fingerprint. All else here guesses which results will be wanted, and a wrong guess costs a read.

Looking a result up by its fingerprint would make the host wait for a device at every layer. So there, a pass that can
be repeated unseen takes the results that it expects, checks all fingerprints at its end, and runs again if one differs.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from offload_disk.plan import PlacedGroup, Plan, Reused, Tier, compiled_blocks
from offload_disk.runtime import Call, Need, Proceed, Stage
from offload_disk.scheduling import lockstep
from offload_disk.scheduling.attributes import settings_of
from offload_disk.scheduling.fingerprints import Fingerprint, read_all
from offload_disk.scheduling.model import SharedModel
from offload_disk.scheduling.modes import Modes, RandomState, autocasts
from offload_disk.scheduling.precompute import Precomputer
from offload_disk.scheduling.results import ResultCache
from offload_disk.scheduling.steps import HORIZON, Pass, PassReader, steps_of
from offload_disk.scheduling.values import Arguments, arguments_of, is_plain_tensor
from offload_disk.torch_private import DisableTorchFunction, any_mode, pop_function_mode

_MOST_SHARE = 16  # the results take at most the model's size over this
_LEAST_SHARE = 50  # a saving under the model's size over this is not worth a new plan
_FEW_STEPS = 4  # room is reserved for so many until the scheduler tells
_MISSES_UNTIL_DROPPED = 2
_LARGEST_IN_MEMORY = 4096  # elements of a layer that are not offloaded, and so are hashed at each use
_REMEMBERED_PROMPTS = 64
_FAST_PATHS = nn.MultiheadAttention, nn.TransformerEncoderLayer  # a function mode turns these off, and the bits change


@dataclass
class _Precomputed:
    """What one pass has computed ahead for its conditions."""

    steps: dict[Hashable, int]  # each step's place among them. The only key is None if the timesteps were unknown.
    digests: dict[tuple[str, int], list[int]] = field(default_factory=dict)  # at each step, of each call of a layer
    is_repeatable: bool = False  # the pass changed neither its arguments nor the random generators


@dataclass
class _Running:
    """The pass that one thread is in."""

    call: Pass
    precomputed: _Precomputed
    precomputer: Precomputer | None  # None if its results should all be there
    leads: bool = True  # of the passes that share a read, one tells the prefetcher what they skip
    defers: bool = False  # it checks its fingerprints when it ends
    unchecked: list[tuple[str, Fingerprint, int]] = field(default_factory=list)  # with the digest that each must have
    calls: Counter[str] = field(default_factory=Counter)  # of each layer so far
    sizes: Counter[str] = field(default_factory=Counter)  # of the results of each layer that could be precomputed
    unknown: set[str] = field(default_factory=set)  # the layers that could not
    refused_bytes: int = 0
    modes: Modes | None = None  # at its last layer


class LayerResults:
    """The layers are guessed before any is read, and the plan gives them groups of their own. The first pass
    *discovers* the true ones, with a hook on each that could be one. A pass with new conditions reads them and
    precomputes their results, and all others skip them."""

    def __init__(self, model: SharedModel) -> None:
        self.reason = ""  # why nothing is reused, if nothing is
        self.is_last_step = False  # of the schedule, in the last pass that began
        self._model, self._offloaded = model, model.offloaded
        self._reader = PassReader(type(model.offloaded.module).forward)
        self._results = ResultCache()
        self._layers: dict[str, int] = {}  # the bytes that each candidate has offloaded
        self._wanted = Reused()  # what the next plan should reuse
        self._planned: frozenset[str] = frozenset()  # the layers that have groups of their own
        self._hooked: list[str] = []
        self._compiled: set[str] = set()  # the blocks, or their children
        self._room = self._most_room = 0
        self._discovered: bool | None = None  # whether the timesteps were known at the discovery
        self._guesses: set[bool] = set()  # for each guess so far, whether a call's arguments were known
        self._tried_again = False  # after a pass in which weights were written
        self._precomputed: dict[Hashable, _Precomputed] = {}  # by a pass's conditions
        self._settings: dict[str, tuple[object, Hashable]] = {}  # of each layer, with the snapshot that they are of
        self._misses: Counter[str] = Counter()
        self._running: dict[int, _Running] = {}  # by thread

    def plan_changed(self, plan: Plan, groups: list[PlacedGroup]) -> None:
        streamed = (Tier.DISK,) if plan.on_cpu else (Tier.DISK, Tier.HOST)
        # While anything of the model streams, a resident layer counts too: its memory goes to one that does.
        streams = any(placed.tier in streamed or placed.group.reused for placed in groups)
        planned, cause = self._offloaded.reserved, self._why_not()
        graphs = set(compiled_blocks(self._offloaded.module))
        self._compiled = {path for path, module in self._offloaded.module.named_modules() if module in graphs}
        layers = self._find_layers() if streams and not cause else {}
        if layers.keys() != self._layers.keys():
            self._discovered = None
        if not layers:
            self.reason = cause or ("no layer is a Linear of the libraries' own" if streams else "no weights stream")
        elif self._wanted.layers and not planned.layers:
            self.reason = "the budget has no room for the results"
        self._layers, self._wanted, self._planned = layers, planned, planned.layers
        self._want(planned._replace(layers=planned.layers.intersection(layers)))
        budget, held = (plan.limits.host, plan.host_bytes) if plan.on_cpu else (plan.limits.device, plan.device_bytes)
        self._most_room = sum(placed.nbytes for placed in groups) // _MOST_SHARE
        # Until a plan counts the results they have what it leaves of the budget. The rest is precomputed again.
        spare = self._most_room if budget is None else min(self._most_room, max(budget - held, 0))
        self._room = planned.result_bytes or spare
        self._results.keep_only(lambda key: key.path in planned.layers)
        self._hook(path for path in layers if path in self._hooked or path in planned.layers)

    def guess(self, arguments: Arguments) -> None:
        """Plan for the likely layers. A plan after the first pass would drop the residents that have them inside.

        Call it before each model of the pipeline, with no arguments unless that model is this one.
        """
        if self._discovered is not None or not self._layers or self._guesses & {True, bool(arguments)}:
            return
        if schedules := self._model.savings.schedules():
            self._guesses.add(bool(arguments))
            steps = min(max(map(len, schedules)), HORIZON + 1) if arguments else _FEW_STEPS
            sizes = self._model.libraries.likely_results(self._offloaded.module, steps, arguments)
            layers = self._worth_planning(sizes)
            self._want_room(layers, sum(sizes[path] for path in layers))

    def expect_new_conditions(self, need: Need) -> None:
        self._offloaded.expect(self._planned, need)

    def release(self) -> None:
        self._results.keep_only()
        self._precomputed.clear()
        self._settings.clear()

    def stop_for_compiler(self) -> None:
        """A hook on each layer would break the graphs of `torch.compile`."""
        if self._layers and self.reason != "the model is compiled":
            self._discovered, self.reason = True, "the model is compiled"
            self._want(Reused())
            self._hook(())
            self._offloaded.expect(self._planned, Need.ALWAYS)

    def _hook(self, paths: Iterable[str]) -> None:
        self._hooked = list(paths)
        self._offloaded.intercept(Stage.UNBOUND, 1, self._intercept, {"", *self._hooked})
        self._offloaded.intercept(Stage.BOUND, 1, self._precompute, {*self._hooked, *self._compiled})

    def _intercept(self, call: Call, proceed: Proceed) -> Any:
        running = self._running.get(threading.get_ident())
        if not call.path:
            self.is_last_step = False
            if self._layers and not running and not (self._discovered and not self._wanted.layers):
                return self._run_pass(call, proceed)
        if running is None or call.path not in self._layers:
            pass
        elif getattr(call.forward, "__func__", None) is not type(call.module).forward:  # someone has patched it
            running.unknown.add(call.path)
            self._want(self._wanted._replace(layers=self._wanted.layers - {call.path}))
        elif call.path in self._planned and (result := self._look_up(call, running)) is not None:
            lockstep.wait_to_leave()
            return result.clone()
        return proceed(*call.args, **call.kwargs)

    # A pass

    def _run_pass(self, call: Call, proceed: Proceed) -> Any:
        running = None if torch.is_grad_enabled() or any_mode() else self._begin_pass(call)
        steps = running.precomputed.steps if running else {}
        self.is_last_step = running is not None and steps.get(running.call.step) == max(steps.values())
        precomputes = (running and running.precomputer) or self._any_precomputes()
        self._offloaded.expect(self._planned, Need.ONCE if precomputes else Need.NEVER if running else Need.ALWAYS)
        if running is None:
            return proceed(*call.args, **call.kwargs)
        try:
            running.leads = not self._running
            self._running[threading.get_ident()] = running
            result = (self._with_precomputing if running.precomputer else self._with_results)(call, proceed, running)
        except BaseException:
            self._precomputed.pop(running.call.conditions, None)
            pop_function_mode(running.precomputer)
            raise
        finally:
            self._running.pop(threading.get_ident(), None)
        if running.precomputer:
            self._learn(running)
        return result

    def _begin_pass(self, call: Call) -> _Running | None:
        model, reader = self._model, self._reader
        may_defer = bool(self._planned and self._offloaded.streams) and not (model.why_not_pure() or model.caches)
        may_defer = may_defer and not model.why_not_this_call(arguments_of(call.args, call.kwargs))
        this = reader.read(call.args, call.kwargs, may_guess=may_defer)
        known, is_new_step = self._precomputed.get(this.conditions), this.step != reader.last_step
        later = None if known and this.step in known.steps else reader.later_timesteps(this, model.savings.schedules())
        reader.remember(this)
        # If the timesteps were never known, the layers that were found see none.
        if known and (
            this.step in known.steps or (later is None and self._discovered is False and None in known.steps)
        ):
            return _Running(this, known, None, defers=may_defer and known.is_repeatable)
        discovers = self._discovered is None or (bool(later) and not self._discovered)
        if discovers and (later == [] or not (this.conditions or later)):
            return None  # no later step, or nothing that it would share with this one
        if not discovers and not self._wanted.layers:
            return None
        if discovers:
            self._hook(self._layers)
        self._results.generation += is_new_step
        precomputer = Precomputer()
        for tensor in this.varying:
            precomputer.mark(tensor, None)
        for index, timestep in enumerate(this.timesteps):
            precomputer.mark(timestep, None if later is None else [step[index] for step in later])
        steps = [None] if later is None else [this.step, *steps_of(later)]
        self._precomputed.pop(this.conditions, None)
        self._precomputed[this.conditions] = known = _Precomputed({step: at for at, step in enumerate(steps)})
        if len(self._precomputed) > _REMEMBERED_PROMPTS:
            del self._precomputed[next(iter(self._precomputed))]
        return _Running(this, known, precomputer)

    def _with_precomputing(self, call: Call, proceed: Proceed, running: _Running) -> Any:
        assert running.precomputer is not None
        on_device, watch = self._offloaded.streams is not None, self._model.watch
        before = on_device and (Fingerprint((call.args, call.kwargs)), RandomState(self._offloaded.device))
        if on_device and running.leads and not lockstep.is_admitted():
            watch.begin()
        with running.precomputer:
            result = proceed(*call.args, **call.kwargs)
        if on_device:
            watch.check()
            after = Fingerprint((call.args, call.kwargs)), RandomState(self._offloaded.device)
            running.precomputed.is_repeatable = before == after
        return result

    def _with_results(self, call: Call, proceed: Proceed, running: _Running) -> Any:
        try:
            result = proceed(*call.args, **call.kwargs)
        except Exception:
            if self._is_verified(running):  # else a wrong result may have caused it
                raise
        else:
            if running.unchecked:
                lockstep.wait_for_other_passes()
            if self._is_verified(running):
                return result
            del result
        running.defers, self._reader.trusts_identity = False, False
        return proceed(*call.args, **call.kwargs)

    def _is_verified(self, running: _Running) -> bool:
        """The fingerprints of all passes that share the read come to the host together."""
        if running.unchecked:
            read_all(fingerprint for each in self._running.values() for _, fingerprint, _ in each.unchecked)
        unchecked, running.unchecked = running.unchecked, []
        is_right = all(fingerprint.digest == expected for _, fingerprint, expected in unchecked)
        for path, _, _ in unchecked if is_right else ():
            self._count_hit(path)
        return is_right

    def _any_precomputes(self) -> bool:
        return any(running.precomputer is not None for running in self._running.values())

    def _learn(self, running: _Running) -> None:
        """Choose the layers from a pass that has precomputed, and the room that their results need."""
        if self._offloaded.may_have_changed and not self._tried_again:  # a quantizer's first call, say
            self._tried_again = True
            self._precomputed.pop(running.call.conditions, None)
            return
        sizes = {path: nbytes for path, nbytes in running.sizes.items() if path not in running.unknown}
        layers, knew_timesteps = set(self._wanted.layers) - running.unknown, None not in running.precomputed.steps
        if self._discovered is None or (knew_timesteps and not self._discovered):
            self._discovered, layers = knew_timesteps, self._worth_planning(sizes)
            self._hook(path for path in self._layers if path in sizes or path in self._planned)
            self._results.keep_only(lambda key: key.path in layers)
            why_none = "the blocks are compiled" if self._compiled else "too few weights are independent of the latents"
            self.reason = "" if layers else why_none
        needed = max(self._results.nbytes + running.refused_bytes, sum(sizes.get(path, 0) for path in layers))
        if running.refused_bytes:
            self._precomputed.pop(running.call.conditions, None)
        if needed > self._most_room and not self._running:  # many prompts at once; the last of their passes decides
            layers = self._worth_reusing({path: sizes.get(path, 0) for path in layers}, len(layers) // 2)
        self._want_room(layers, needed)

    def _want_room(self, layers: set[str], needed: int) -> None:
        """With room to spare for a second guidance pass, which saves planning again."""
        room = self._wanted.result_bytes if needed <= self._wanted.result_bytes else min(2 * needed, self._most_room)
        self._want(Reused(frozenset(layers), room))

    def _worth_planning(self, sizes: Mapping[str, int]) -> set[str]:
        layers = self._worth_reusing(sizes)
        return layers if self._is_much(layers - self._wanted.layers) else layers & self._wanted.layers

    def _is_much(self, layers: set[str]) -> bool:
        return sum(self._layers[path] for path in layers) * _LEAST_SHARE >= self._most_room * _MOST_SHARE

    def _worth_reusing(self, sizes: Mapping[str, int], most: int | None = None) -> set[str]:
        """Those that save the most for the room that they take."""
        chosen, room, layers = set(), self._most_room, self._layers
        for path in sorted(filter(layers.get, sizes), key=lambda path: (sizes[path] / layers[path], path))[:most]:
            if sizes[path] <= room and Reused.is_worth_it(sizes[path], layers[path]):
                chosen.add(path)
                room -= sizes[path]
        return chosen if self._is_much(chosen) else set()

    def _want(self, wanted: Reused) -> None:
        if wanted != self._wanted and (wanted.layers or self._wanted.layers):
            self._wanted = wanted
            self._offloaded.reserve(wanted)

    # A layer

    def _look_up(self, call: Call, running: _Running) -> torch.Tensor | None:
        if running.precomputer is not None:
            return None
        path, known, result = call.path, running.precomputed, None
        running.calls[path] += 1
        if fingerprints := self._fingerprints(call, call.args[:1], running) or []:
            digests = known.digests.get((path, running.calls[path])) if running.defers else None
            step = min(known.steps.get(running.call.step, 0), len(digests) - 1) if digests else 0
            digest = digests[step] if digests else fingerprints[0].digest
            result = self._results.get(_Key(path, digest, fingerprints[0].layout))
        if result is None:
            self._note_miss(path, running)
            return None
        if digests:
            running.unchecked.append((path, fingerprints[0], digest))
        else:
            self._count_hit(path)
        if running.leads and not self._any_precomputes():
            self._offloaded.skip(path)
        return result

    def _count_hit(self, path: str) -> None:
        self._misses.pop(path, None)
        self._offloaded.counters.results_reused += 1

    def _note_miss(self, path: str, running: _Running) -> None:
        """The next such pass precomputes anew. If that does not help, the layer streams with its block again."""
        self._precomputed.pop(running.call.conditions, None)
        self._offloaded.expect(self._planned, Need.ALWAYS)
        self._misses[path] += 1
        if self._misses[path] > _MISSES_UNTIL_DROPPED * len(self._running):
            self._want(self._wanted._replace(layers=self._wanted.layers - {path}))

    def _precompute(self, call: Call, proceed: Proceed) -> Any:
        running = self._running.get(threading.get_ident())
        if running is None or (precomputer := running.precomputer) is None or call.path in running.unknown:
            return proceed(*call.args, **call.kwargs)
        if call.path in self._compiled:
            return precomputer.unseen(lambda: proceed(*call.args, **call.kwargs))
        try:
            precomputer.paused, path = True, call.path
            running.calls[path] += 1
            later = precomputer.later(call.args[0]) if call.args and isinstance(call.args[0], torch.Tensor) else None
            result = proceed(*call.args, **call.kwargs)
            # Taken after the call, since a quantizer begins its first by setting some of its options.
            with DisableTorchFunction():
                fingerprints = None if later is None else self._fingerprints(call, [call.args[0], *later], running)
            if later is None or fingerprints is None or type(result) is not torch.Tensor:
                running.unknown.add(path)
                precomputer.mark(result, None)
                return result
            read_all(fingerprints)
            keys = [_Key(path, each.digest, each.layout) for each in fingerprints]
            running.precomputed.digests[path, running.calls[path]] = [key.digest for key in keys]
            running.sizes[path] += result.nbytes * len(keys)
            self._keep(keys[0], result, running)
            if running.refused_bytes and not self._discovered:  # all is precomputed again, so only the sizes count now
                precomputer.mark(result, [result.detach()] * len(later))
                return result
            results = []
            for key, value in zip(keys[1:], later, strict=True):
                if (kept := self._results.get(key)) is None:
                    self._keep(key, kept := proceed(value), running)
                results.append(kept)
            precomputer.mark(result, results)
            return result
        finally:
            precomputer.paused = False

    def _keep(self, key: "_Key", result: torch.Tensor, running: _Running) -> None:
        is_worth_it = Reused.is_worth_it(running.sizes[key.path], self._layers[key.path])
        is_wanted = key.path in self._wanted.layers or (is_worth_it and not self._discovered)
        if not is_wanted or self._results.get(key) is not None:
            return
        if self._results.shrink_to(self._room - result.nbytes):
            counters = self._offloaded.counters
            gauge = counters.host if self._offloaded.streams is None else counters.device
            self._results.add(key, gauge.track(result.clone()), result.nbytes)
        else:
            running.refused_bytes += result.nbytes

    def _fingerprints(self, call: Call, inputs: Iterable[torch.Tensor], running: _Running) -> list[Fingerprint] | None:
        """Of this call with each of these inputs. None unless a result can stand for it."""
        layer, model = call.module, self._model
        if len(call.args) != 1 or call.kwargs or not is_plain_tensor(call.args[0]) or torch.is_grad_enabled():
            return None
        # Inside a pass that defers, no code runs that could change the model's attributes or torch's flags.
        known = running.defers and self._settings.get(call.path)
        if known and known[0] is model.attributes(look=False):
            settings = known[1]
        else:
            settings = model.libraries.is_pure_layer(layer) and (type(layer).forward, settings_of(layer))
            self._settings[call.path] = running.defers and model.attributes(look=False), settings
        if not settings or (version := self._offloaded.version(call.path)) is None or any_mode():
            return None
        if not (running.defers and running.modes and running.modes.autocast == autocasts(self._offloaded.device)):
            running.modes = model.modes()
        # A quantizer keeps its options in the layer, in the weight, or in an object that one of them holds.
        weights = (each for each in (*layer._parameters.values(), *layer._buffers.values()) if each is not None)
        context = settings, tuple(map(settings_of, map(vars, weights))), version.stored, running.modes.for_kernels
        return [Fingerprint([each, *version.in_memory], context) for each in inputs]

    # The candidates

    def _why_not(self) -> str:
        root = self._offloaded.module
        if not self._model.savings.reuse_results:
            return "it is turned off"
        if any(isinstance(module, _FAST_PATHS) for module in root.modules()):
            return "the model has torch's own attention layers"
        return ""

    def _find_layers(self) -> dict[str, int]:
        layers = {}
        for path, parts in self._offloaded.separable_layers.items():
            offloaded = sum(part.nbytes for part in parts if part.weight is not None)
            in_memory = sum(part.tensor.numel() for part in parts if part.weight is None)
            if self._model.libraries.is_pure_layer(parts[0].owner) and (
                in_memory <= _LARGEST_IN_MEMORY or not offloaded
            ):
                layers[path] = offloaded
        return layers


@dataclass(frozen=True, slots=True)
class _Key:
    path: str
    digest: int
    layout: Any = field(hash=False)
