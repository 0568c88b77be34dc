"""One offloaded model: its inventory, its weights, and whether those still match the plan."""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import nn

from offload_disk.errors import OffloadError
from offload_disk.plan import Group, Model, Reused, compiled_blocks
from offload_disk.runtime.model import exchange
from offload_disk.runtime.model.inventory import Inventory, Kind, Part, take_inventory
from offload_disk.runtime.model.repacking import Repacker
from offload_disk.runtime.model.training import Training
from offload_disk.runtime.model.watch import Watch
from offload_disk.runtime.settings import ComponentSettings, Conventions
from offload_disk.runtime.transfer.fetcher import Fetcher
from offload_disk.runtime.transfer.streams import stream_module
from offload_disk.runtime.weights import commits, spilling
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.runtime.weights.value import Value
from offload_disk.store import Extent, Store, alignment_offset_of, bytes_of, is_borrowed
from offload_disk.store.copies import CPU, normal_mode
from offload_disk.torch_private import DisableTorchFunctionSubclass


class Change(IntEnum):
    """How a model differs from the one that the plan was made for."""

    NONE = 0
    VALUES = 1  # some weights lie elsewhere, but their sizes are the same
    STRUCTURE = 2


class Component:
    def __init__(
        self, module: nn.Module, settings: ComponentSettings, conventions: Conventions, fetcher: Fetcher
    ) -> None:
        self.module = module
        self.settings = settings
        self.conventions = conventions
        self.store = Store(settings.disk_path, conventions.label(module), fetcher.engine, fetcher.fallbacks)
        self.table = WeightTable(fetcher, self.store)
        self.inventory = Inventory()
        self.offloaded = False  # whether its tensors have been exchanged
        self.reused = Reused()  # the layers that the next plan should make groups of their own
        self.separable_layers: dict[str, list[Part]] = {}  # the layers for which it can, by path
        self._watch: Watch | None = None
        self._planned: tuple[int, Any, Any] = -1, None, None  # the table's moves, structure and extents when planned
        self._repacker = Repacker()
        self.training = Training()
        self._streamed_adapters = weakref.WeakKeyDictionary[nn.Module, set[str]]()  # the keys of their parameters
        self._in_use: set[str] = set()  # weights that stay in memory because another thread was using them
        # Where persisted weights came from, by their place in the module, since wrapping a layer changes its name.
        self._origins: dict[tuple[int, str], Value] = {}

    @property
    def parts(self) -> list[Part]:
        return self.inventory.parts

    @property
    def may_have_changed(self) -> bool:
        return self.table.moves != self._planned[0]

    def join(self, fetcher: Fetcher, settings: ComponentSettings) -> None:
        self.settings = settings
        self.table.join(fetcher)
        self.table.training_advice = ""
        self.training.allow_again()
        self._in_use.clear()
        if settings.disk_path is not None:
            self.store.folder = settings.disk_path

    def require_open(self) -> None:
        self.table.require_open(self.settings.name)

    def take_inventory(self) -> Inventory:
        """What the module holds now, which may be newer than `inventory`."""
        excluded = tuple(f"{path}." for path in self.settings.exclude_modules)
        return take_inventory(
            self.module,
            self.table,
            self.conventions,
            self._repacker,
            lambda name: name in self.training.names or name in self._in_use or name.startswith(excluded),
            {id(module._parameters.get(key)) for module, keys in self._streamed_adapters.items() for key in keys},
        )

    def adapters_in_files(self) -> list[Part]:
        """The frozen weights of adapters that stay on the device so far, and could stream from their own files."""
        with DisableTorchFunctionSubclass():
            fixed = (part for part in self.inventory.adapters if part.kind is Kind.FIXED)
            frozen = (part for part in fixed if not part.tensor.requires_grad)
            return [part for part in frozen if self._has_file(part)]

    def _has_file(self, part: Part) -> bool:
        if part.weight is not None:  # it was parked
            return part.weight.value.in_checkpoint
        return _is_mapped(part) or (id(part.holder), part.key) in self._origins

    def parts_without_weights(self) -> list[Part]:
        """Those that may leave memory. A new adapter is among them, so that its place in its file is remembered."""
        leaving = [part for part in self.parts if part.kind in (Kind.STREAMABLE, Kind.PARKED)]
        return [part for part in (*leaving, *filter(_is_mapped, self.adapters_in_files())) if part.weight is None]

    def stream_adapters(self) -> None:
        """From now on, those weights stream with their blocks while their adapter is active."""
        for part in self.adapters_in_files():
            self._streamed_adapters.setdefault(part.owner, set()).add(part.key)
        self.inventory = self.take_inventory()

    def streamable(self, names: Iterable[str] | None = None) -> list[Part]:
        parts = self.parts if names is None else (part for name in names for part in self.inventory.by_name[name])
        return [part for part in parts if part.kind is Kind.STREAMABLE]

    def weights(self, group: Group | None = None) -> list[Weight]:
        names = None if group is None else [name for member in group.members for name in member.weights]
        return list(dict.fromkeys(part.weight for part in self.streamable(names) if part.weight is not None))

    # Noticing changes

    def look_for_changes(self) -> None:
        """The cheap check before each call. If the model has changed, `may_have_changed` becomes true."""
        self.check_weights()
        with self.without_temporary_wrappers():
            changed = self._watch is None or self._watch.changed()
            if torch.is_grad_enabled():
                changed |= self.training.look((self.take_inventory() if changed else self.inventory).parts)
        if changed:
            self.table.note_change(moved=True)

    def has_new_modules(self) -> bool:
        return self._watch is not None and self._watch.holds_other_objects()

    def check_weights(self) -> None:
        """Stop using a damaged compressed file, and raise if a stale alias was written."""

        @cache
        def held() -> set[Weight | None]:
            return {part.weight for part in self.take_inventory().parts}

        def is_replaced(successor: object) -> bool:  # the last inventory may still list a replaced weight
            return isinstance(successor, Weight) and successor.materialized is None and successor not in held()

        spilling.leave_damaged_copies(self.table)
        self.table.stale_aliases.check(is_replaced)

    def refresh(self) -> Change:
        """Take the inventory anew, and compare it with the plan's."""
        self.conventions.check(self.module)
        spilling.leave_damaged_copies(self.table)
        commits.end_exposures(self.table)
        self.inventory = self.take_inventory()
        if self.training.look(self.parts, lambda part: part.weight is None and exchange.is_held(part.tensor)):
            self.inventory = self.take_inventory()
        if self.inventory.unloaded and not self.offloaded:
            raise OffloadError(
                f"{self.inventory.unloaded[0]} has no data: it is on the meta device. Load the model without a "
                "device_map that offloads, and without enable_sequential_cpu_offload. If you moved it there to drop "
                "it, set that component of the pipeline to None."
            )
        watch = Watch(self.module, self.conventions)
        if self._planned[1] != (self.inventory.structure(), watch.structure()):
            return Change.STRUCTURE
        if self._planned[2] != self.inventory.extents():
            return Change.VALUES
        self._watch, self._planned = watch, (self.table.moves, *self._planned[1:])
        self.separable_layers = self._separable_layers()
        return Change.NONE

    def mark_planned(self) -> None:
        self.training.mark_planned()
        self.separable_layers = self._separable_layers()
        earlier, self._watch = self._watch, Watch(self.module, self.conventions)
        if earlier is not None:  # The plan may have been made for another model's call, without a look at this one.
            self._watch.keep_state_of(earlier)
        structure = self.inventory.structure(), self._watch.structure()
        self._planned = self.table.moves, structure, self.inventory.extents()

    def without_temporary_wrappers(self) -> AbstractContextManager[None]:
        return nullcontext() if self._watch is None else self._watch.without_temporary_wrappers()

    def begin_training(self) -> None:
        """Materialize the unfrozen parameters now. The next call plans for them."""
        with normal_mode():
            if self.training.look(self.take_inventory().parts):
                parts = [part for part in self.take_inventory().parts if part.name in self.training.names]
                self._exchange(exchange.to_plain(parts, self.table.device))
                self.table.note_change(moved=True)

    def refuse_training(self, error: OffloadError) -> bool:
        """Keep streaming unfrozen parameters that do not fit, so only backward fails. Returns whether any do."""
        if refused := self.training.refuse():
            self.table.training_advice = f"Unfrozen weights must stay on the device, and these do not fit. {error}"
            self.table.note_change(moved=True)
        return refused

    # Applying a plan

    def add_weights(self, parts: Sequence[Part], inventory: Inventory) -> None:
        """Give each of these plain parts a weight. Its value lies in the checkpoint if the tensor still equals that."""
        with DisableTorchFunctionSubclass():
            firsts: dict[Any, Part] = {}
            for part in parts:
                firsts.setdefault(part.place(), part)
            names = {place: inventory.unique_name(part) for place, part in firsts.items()}
            on_cpu = {names[place]: part.tensor.detach() for place, part in firsts.items() if part.tensor.device == CPU}
            located = self.store.locate(on_cpu, self.conventions.checkpoint_paths(self.module)) if on_cpu else {}
            weights = {
                place: self.table.add(
                    self.conventions.stored_name(names[place]), self._value(part, located.get(names[place]))
                )
                for place, part in firsts.items()
            }
            for part in parts:
                part.weight = weights[part.place()]

    def _value(self, part: Part, located: Extent | None) -> Value:
        tensor = part.tensor.detach()
        offset = alignment_offset_of(tensor)
        if located and (located.is_aligned_in_file or self.table.device != CPU):  # otherwise each use would copy it
            return Value(located, offset)
        # A weight on a GPU goes from there to its tier directly, so that the model is never whole in RAM.
        value = Value(Extent.of(tensor), offset) if stream_module(tensor.device) else Value.of(tensor)
        # A new plan may stream a weight that was persisted. If that is unchanged, it need not be written again.
        if (origin := self._origins.get((id(part.holder), part.key))) and origin.has_layout_of(value):
            with suppress(OffloadError):
                if self.store.equals(origin.extent, bytes_of(tensor).cpu()):
                    return origin
        return value

    def describe(self, name: str) -> Model:
        """Describe this component for the planner."""
        sizes: dict[str, int] = {}
        firsts: dict[Weight | None, str] = {}
        for key, weight in dict.fromkeys((part.name, part.weight) for part in self.streamable()):
            assert weight is not None
            sizes[key] = sizes.get(key, 0) + weight.value.narrowed_extent().length
            firsts.setdefault(weight, key)
        ties = {part.name: firsts[part.weight] for part in self.streamable() if firsts[part.weight] != part.name}
        settings = self.settings
        layers = self.reused.layers and self.reused.layers.intersection(self._separable_layers())
        threshold, reused = settings.persistence_threshold, self.reused._replace(layers=layers)
        return Model(
            name, self.module, settings.grouping, settings.role.calls_per_generation, threshold, sizes, ties, reused
        )

    def keep_reused(self, groups: Iterable[Group]) -> None:
        """Drop the reused layers that the plan has refused, so that later plans are not asked for them."""
        layers = frozenset(group.members[0].module for group in groups if group.reused)
        self.reused = self.reused._replace(layers=layers, result_bytes=self.reused.result_bytes if layers else 0)

    def _separable_layers(self) -> dict[str, list[Part]]:
        """The modules without children or tied weights, outside compiled blocks."""
        in_graphs = {id(inner) for block in compiled_blocks(self.module) for inner in block.modules()}
        layers: dict[str, list[Part]] = {}
        owners: dict[Weight | None, set[str]] = {}
        for part in self.parts:
            if (path := part.name.rpartition(".")[0]) and not part.owner._modules and id(part.owner) not in in_graphs:
                layers.setdefault(path, []).append(part)
            owners.setdefault(part.weight, set()).add(path)
        owners.pop(None, None)
        tied = {path for paths in owners.values() if len(paths) > 1 for path in paths}
        return {path: parts for path, parts in layers.items() if path not in tied}

    def prepare_exchange(self, persisted: set[str]) -> exchange.Exchange:
        """Prepare the exchange after which exactly the `persisted` weights and the fixed ones are plain tensors."""
        leaving = [
            p for p in self.parts if p.kind is Kind.PARKED or (p.kind is Kind.STREAMABLE and p.name not in persisted)
        ]
        staying = set(self.parts) - set(leaving)
        plain = exchange.to_plain((part for part in self.parts if part in staying), self.table.device)
        for part in (part for replacement in plain for part in replacement.parts):
            if part.weight is None or (value := part.weight.value).casts:
                continue
            if value.in_checkpoint or self.store.originals.has_original(value.extent):
                self._origins[id(part.holder), part.key] = value
        return exchange.to_offloaded(leaving) + plain

    def carry_out(self, prepared: exchange.Exchange) -> None:
        self.offloaded = True
        self._exchange(prepared)
        self._repacker.replace(self.inventory.outermost, self.table.device)
        exchange.rewrap(self.inventory.wrappers, self.table.device)
        self.inventory = self.take_inventory()

    def _exchange(self, prepared: exchange.Exchange) -> None:
        if staying := exchange.carry_out(prepared, self.table, self.training.names):
            self._in_use.update(part.name for part in staying)
            self.table.fallbacks.note(
                "in use",
                f"{staying[0].name} stays in memory, because another thread may be using it. Enable offloading again "
                "to stream it.",
            )

    def prepare_restore(self) -> exchange.Exchange:
        spilling.leave_damaged_copies(self.table)
        self.inventory = self.take_inventory()
        self.training.look(self.parts)
        with normal_mode():
            return exchange.to_plain(self.parts, CPU)

    def close(self, restored: exchange.Exchange | None) -> None:
        if restored is not None:
            with normal_mode():
                self._exchange(restored)
                self._repacker.replace(self.inventory.outermost, CPU)
                exchange.rewrap(self.inventory.wrappers, CPU)
        self.inventory, self._watch, self._planned, self._origins = Inventory(), None, (-1, None, None), {}
        self.separable_layers = {}
        self.table.close()


def _is_mapped(part: Part) -> bool:
    return type(part.tensor) is nn.Parameter and is_borrowed(part.tensor)
