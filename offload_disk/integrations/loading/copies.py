"""Keep the copies that a loader makes of its checkpoint out of RAM.

Loaders cast, split, join and quantize weights in more ways than could be listed, so this works below all of them,
on operators and storages:

- A cast or a plain copy of mapped bytes is *deferred*: its result is memory that nobody has touched. When the load
  ends, the store converts all of them into one file, or finds that it has done so before without reading a weight.
- Whatever else is made from the checkpoint is computed as usual, and so is a deferred result that someone reads.
  These *computed* storages are spilled whenever a batch of them has survived.

In both cases the storage is then pointed at the file, and every tensor on it follows, wherever the loader has put it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from offload_disk.activations.trees import tensors_in
from offload_disk.integrations.loading.storages import has_own_dispatch, is_plain, redirect, tensor_on
from offload_disk.io import trim_heap
from offload_disk.io.platform.mappings import map_blank
from offload_disk.store import Extent, Store
from offload_disk.torch_private import (
    DisableTorchDispatch,
    DisableTorchFunction,
    TorchDispatchMode,
)

BATCH_BYTES = 256 * 2**20
"""The computed bytes that wait in RAM for one spill file: larger means fewer files."""

aten = torch.ops.aten
_RAW_ACCESS = frozenset(
    {"__array__", "__deepcopy__", "__dlpack__", "__reduce_ex__", "__repr__", "data_ptr", "numpy", "tolist"}
    | {"_typed_storage", "share_memory_", "storage", "untyped_storage"}
)


class _Recipe(NamedTuple):
    source: Tensor  # contiguous and mapped
    dtypes: tuple[torch.dtype, ...]  # the casts, in order

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[-1] if self.dtypes else self.source.dtype


class _Copies:
    """The storages that one load has made from its checkpoint, and that are in no file yet."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._deferred: WeakKeyDictionary[UntypedStorage, _Recipe] = WeakKeyDictionary()
        # Ordered, so that the same load makes the same spill file.
        self._computed: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._computed_at_most = 0

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run or defer an operator that is not a view."""
        if (recipe := self._recipe(func, args, kwargs)) is not None:
            return self._defer(recipe)
        inputs = _storages((args, kwargs))
        if any(storage in self._deferred or self._is_mapped(storage) for storage in inputs):
            self._make_room()
        for storage in inputs:
            self._compute(storage)
        if func._schema.is_mutable:
            self._compute_readers_of(inputs)
        from_checkpoint = any(storage in self._computed or self._is_mapped(storage) for storage in inputs)
        result = func(*args, **kwargs)
        if from_checkpoint:
            for storage in _storages(result):
                if storage.resizable():
                    self._track(storage)
        return result

    def adopt(self, tensor: Tensor) -> None:
        """A tensor from NumPy looks mapped and is not. transformers dequantizes GGUF files into such."""
        for storage in _storages(tensor):
            if self._is_mapped(storage):
                self._make_room()
                self._track(storage)

    def expose(self, tensor: Tensor) -> None:
        """Someone takes the address of these bytes: they must be there, and stay there."""
        for storage in _storages(tensor):
            self._compute(storage)
            self._computed.pop(storage, None)

    def undo_casts(self, parameters: Iterable[Parameter], dtype: torch.dtype) -> set[Parameter]:
        """Give those that are deferred casts to `dtype` their mapped source back. Returns them."""
        undone = set()
        with DisableTorchFunction(), DisableTorchDispatch():
            for parameter in filter(is_plain, parameters):
                recipe = self._deferred.get(parameter.untyped_storage())
                if recipe is None or recipe.dtypes != (dtype,) or type(parameter) is not Parameter:
                    continue
                if (parameter.dtype, parameter.shape) == (dtype, recipe.source.shape) and _is_row_major(parameter):
                    parameter.data = recipe.source
                    undone.add(parameter)
        return undone

    def finish(self) -> None:
        self._convert()
        # A remnant is not worth a file. It is often a buffer that offloading would never spill.
        self._spill(above=BATCH_BYTES // 16)

    def _is_mapped(self, storage: UntypedStorage) -> bool:
        """A quick guess. What the store cannot find in a file at the end is computed after all."""
        return not (storage.resizable() or storage in self._deferred or storage in self._computed)

    def _recipe(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Recipe | None:
        """How to make the result later, if it is a contiguous cast or copy of mapped bytes."""
        if func is aten.cat.default and len(args[0]) == 1:
            tensor = args[0][0]  # how single-file converters copy one part of a fused weight
        elif func is aten._to_copy.default or func is aten.clone.default:
            tensor = args[0]
        else:
            return None
        if not (is_plain(tensor) and tensor.numel() and _is_row_major(tensor) and _keeps_layout(kwargs)):
            return None
        storage = tensor.untyped_storage()
        dtypes: tuple[torch.dtype, ...]
        if self._is_mapped(storage):
            source, dtypes = tensor, ()
        elif (earlier := self._deferred.get(storage)) is not None and earlier.dtype == tensor.dtype:
            start = tensor.storage_offset()
            source, dtypes = earlier.source.view(-1)[start : start + tensor.numel()], earlier.dtypes
        else:
            return None
        dtype = kwargs.get("dtype") or tensor.dtype
        # A view of our own, since `tensor.data = ...` may point the loader's at other bytes.
        return _Recipe(source.detach().view(tensor.shape), dtypes if dtype == tensor.dtype else (*dtypes, dtype))

    def _defer(self, recipe: _Recipe) -> Tensor:
        blank = map_blank(recipe.source.numel() * recipe.dtype.itemsize)
        storage = torch.frombuffer(blank, dtype=torch.uint8).untyped_storage()
        self._deferred[storage] = recipe
        return tensor_on(storage, recipe.dtype, recipe.source.shape)

    def _compute(self, storage: UntypedStorage) -> None:
        if (recipe := self._deferred.pop(storage, None)) is not None:
            value = recipe.source
            for dtype in recipe.dtypes[:-1]:
                value = value.to(dtype)
            tensor_on(storage, recipe.dtype, value.shape).copy_(value)
            self._track(storage)

    def _compute_readers_of(self, changing: list[UntypedStorage]) -> None:
        for changed in filter(self._is_mapped, changing):
            start, end = changed.data_ptr(), changed.data_ptr() + changed.nbytes()
            for storage, (source, _) in list(self._deferred.items()):
                if source.data_ptr() < end and start < source.data_ptr() + source.nbytes:
                    self._compute(storage)

    def _track(self, storage: UntypedStorage) -> None:
        if storage not in self._computed:
            self._computed[storage] = storage.nbytes()
            self._computed_at_most += storage.nbytes()

    def _make_room(self) -> None:
        """Called as the loader turns to the checkpoint again, when its last weight's temporaries are gone."""
        if self._computed_at_most > BATCH_BYTES:
            self._spill(above=BATCH_BYTES)

    def _spill(self, above: int) -> None:
        self._computed_at_most = sum(self._computed.values())
        if self._computed_at_most > above:
            storages = _numbered([storage for storage in self._computed if storage.nbytes()])
            in_ram = {name: Extent.of(tensor_on(s, torch.uint8, (s.nbytes(),))) for name, s in storages.items()}
            self._map(storages, self._store.spill(in_ram))
            self._computed.clear()
            self._computed_at_most = 0
            del storages, in_ram
        trim_heap()

    def _convert(self) -> None:
        storages = _numbered(list(self._deferred))
        if not storages:
            return
        sources = self._store.locate({name: self._deferred[storage].source for name, storage in storages.items()})
        by_casts: dict[tuple[torch.dtype, ...], dict[str, Extent]] = defaultdict(dict)
        found = {}
        for name, source in sources.items():
            dtypes = self._deferred[storages[name]].dtypes
            # A copy is aligned, and alignment chooses kernels: only then can the checkpoint's own bytes serve.
            if not dtypes and source.alignment_offset == 0:
                found[name] = source
            else:
                by_casts[dtypes][name] = source
        for dtypes, extents in by_casts.items():
            found |= self._store.convert(extents, dtypes)
        self._map(storages, found)
        for name in found:
            del self._deferred[storages[name]]
        for name, storage in storages.items():
            if name not in found:
                self._make_room()
                self._compute(storage)

    def _map(self, storages: dict[str, UntypedStorage], extents: dict[str, Extent]) -> None:
        redirect({storages[name]: self._store.map(extent).untyped_storage() for name, extent in extents.items()})


class _Operators(TorchDispatchMode):
    def __init__(self, copies: _Copies) -> None:
        super().__init__()
        self._copies = copies

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # a quantized tensor goes first, and its operators on plain ones then come here
        with DisableTorchFunction():
            if func is aten.lift_fresh.default:
                self._copies.adopt(args[0])
            if not func.is_view:
                return self._copies.run(func, args, kwargs)
            # Under `inference_mode`, `to` and `contiguous` arrive whole and claim to be views.
            if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
                with self:
                    return func.decompose(*args, **kwargs)
            return func(*args, **kwargs)


class _RawAccess(TorchFunctionMode):
    """Sees the methods that reach a tensor's bytes without an operator."""

    def __init__(self, copies: _Copies) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _RAW_ACCESS:
            with DisableTorchFunction(), DisableTorchDispatch():
                self._copies.expose(args[0])
        elif func is torch.asarray and isinstance(args[0], UntypedStorage):
            # This is how safetensors wraps its mapping. To a dispatch mode it looks just like `from_numpy`.
            with DisableTorchDispatch():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def copies_on_disk(store: Store) -> Iterator[_Copies]:
    """When this ends, what the calling thread made meanwhile from mapped tensors maps files of `store`."""
    copies = _Copies(store)
    with _RawAccess(copies), _Operators(copies):
        yield copies
    with DisableTorchFunction(), torch.no_grad():
        copies.finish()


def _storages(tree: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in tensors_in(tree) if is_plain(tensor)]


def _numbered(storages: list[UntypedStorage]) -> dict[str, UntypedStorage]:
    return {str(index): storage for index, storage in enumerate(storages)}


def _is_row_major(tensor: Tensor) -> bool:
    """Stricter than `is_contiguous`, which ignores the strides of dimensions of size one. A copy keeps those."""
    strides = torch.empty(tensor.shape, device="meta").stride()
    return tensor.stride() == strides and not (tensor.is_conj() or tensor.is_neg())


def _keeps_layout(options: dict[str, Any]) -> bool:
    return (
        torch.device(options.get("device") or "cpu").type == "cpu"
        and options.get("layout") in (None, torch.strided)
        and options.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        and not options.get("pin_memory")
    )
