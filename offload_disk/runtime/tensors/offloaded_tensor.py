"""The tensor that a model holds in place of a weight that is not loaded.

It has the weight's shape, dtype, strides and device, and no memory. Its views and casts are offloaded tensors too, so
they cost nothing. Any other read fetches the value, and a write gives the weight a new one.

Functions that only compute are handled in `__torch_function__`, with real tensors. Below that level torch picks other
kernels for a subclass and autocast does not apply, and either would change the bits. Everything else is handled in
`__torch_dispatch__`, where the operator's schema says what is viewed and what is written.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from offload_disk import operators
from offload_disk.errors import OffloadError
from offload_disk.operators import aten
from offload_disk.runtime.lock import lock_all
from offload_disk.runtime.tensors.backward import SavingReferences, as_used, forget_autocast_copies
from offload_disk.runtime.weights import commits, reading, writing
from offload_disk.runtime.weights.table import Weight, WeightTable
from offload_disk.store import savers
from offload_disk.store.copies import CPU, flat, is_dense
from offload_disk.torch_private import (
    MAY_ASSIGN_DATA,
    DisableTorchFunctionSubclass,
    OpOverload,
    decompose,
    is_alias_of,
    is_composite,
    make_subclass,
    make_wrapper_subclass,
    may_assign_data,
    no_torch_function,
    override_kernel,
    set_data,
    tree_leaves,
    tree_map_only,
)

_OWN_ATTRIBUTES = ("_weight", "_whole", "_is_param")
_META = torch.device("meta")


def given_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that others put on a weight, which its copies and replacements keep."""
    return {key: item for key, item in vars(tensor).items() if key not in _OWN_ATTRIBUTES}


class OffloadedTensor(torch.Tensor):
    _weight: Weight
    _whole: bool  # whether it is the weight's whole value in its own shape, and not another view of it
    _original: type[torch.Tensor] = nn.Parameter
    _propagates = False  # whether every result has the original class too, as with GGUF's

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # accelerate and transformers make a parameter "of the same type" from a value.
        return cls._original(*args, **kwargs)

    @classmethod
    def of(cls, weight: Weight, like: torch.Tensor | None = None) -> "OffloadedTensor":
        """An offloaded tensor for the weight's value, or for the view of it that the meta tensor `like` describes."""
        value = weight.value
        whole = layout = (value.extent.shape, value.extent.strides, 0, value.dtype)
        if like is not None:
            layout = (tuple(like.shape), like.stride(), int(like.storage_offset()), like.dtype)
        with torch.inference_mode(False):
            self = make_wrapper_subclass(cls, *layout[:3], dtype=layout[3], device=_META, dispatch_device=True)
        self._weight, self._whole = weight, layout == whole
        return self

    @property
    def _table(self) -> WeightTable:
        return self._weight.table

    def view_of(self, base: torch.Tensor) -> torch.Tensor:
        """The same view as this tensor, but of `base`, which is the weight's value as a real tensor."""
        if self._whole:
            return base
        with DisableTorchFunctionSubclass():
            if base.dtype != self.dtype:
                data = flat(base).view(torch.uint8)
                base = data[: len(data) - len(data) % self.dtype.itemsize].view(self.dtype)
            return base.as_strided(self.shape, self.stride(), base.storage_offset() + self.storage_offset())

    def with_metadata(self, tensor: torch.Tensor) -> torch.Tensor:
        """The real `tensor` with this one's parameter class, `requires_grad` and attributes."""
        if isinstance(self, nn.Parameter):
            tensor = make_subclass(self._original, tensor, self.requires_grad)
        elif self.requires_grad:
            tensor = tensor.detach().requires_grad_()
        vars(tensor).update(given_attributes(self))
        return tensor

    def fetch(self, device: torch.device | None = None) -> torch.Tensor:
        """A real copy, on the onload device unless another is named."""
        return self.view_of(reading.copy(self._weight, device))

    def mapped(self) -> torch.Tensor:
        """A real CPU tensor that must not be written. It takes no memory if a file can back it."""
        return self.view_of(reading.mapped(self._weight))

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        with self._table.locked():
            if isinstance(new, OffloadedTensor):
                self.point_to(new._weight, new._meta())
            else:
                self.point_to(writing.assign(self._weight, new))

    def point_to(self, weight: Weight, like: torch.Tensor | None = None) -> None:
        """Become the tensor that `of` makes of these arguments. The caller holds the session lock."""
        old, twin = self._weight, OffloadedTensor.of(weight, like)
        # A widening cast, or the cast back, changes nothing for the plan.
        old.table.note_change(moved=weight.extent is not old.value.extent or bool(weight.value.lossy_casts))
        with DisableTorchFunctionSubclass():
            set_data(self, twin)
        self._weight, self._whole = twin._weight, twin._whole

    def _meta(self) -> torch.Tensor:
        with DisableTorchFunctionSubclass():
            memory = torch.empty(self._weight.value.nbytes // self.dtype.itemsize, dtype=self.dtype, device="meta")
            return memory.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(types) > 1 and any(hasattr(other, "_precedes_offloaded") for other in types):
            return NotImplemented  # the snapshot checks its mapping, and then calls this again
        kwargs = kwargs or {}
        if func is may_assign_data:
            return isinstance(args[0], OffloadedTensor) and _can_take(args[0], args[1])
        name = getattr(func, "__name__", "")
        if name in operators.BYPASSES and isinstance(args[0], OffloadedTensor):  # as in `Tensor.numpy(weight)`
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name in operators.RESHAPERS_IN_PLACE:
            args[0].data = getattr(args[0].data, name[:-1])(*args[1:], **kwargs)
            return args[0]
        if operators.only_computes(func, kwargs):
            return _compute(func, args, kwargs)
        if name in ("requires_grad_", "__set__") and args and isinstance(args[0], OffloadedTensor):
            args[0]._table.note_change(moved=False)
        with DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if cls._propagates and args and isinstance(args[0], cls) and name != "__get__":
            return (
                tree_map_only(torch.Tensor, args[0]._of_my_class, result) if type(result) is not torch.Size else result
            )
        return result

    def _of_my_class(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, self._original) and type(tensor) is not OffloadedTensor:
            return tensor
        if not isinstance(tensor, OffloadedTensor):
            return self.with_metadata(tensor)
        view = self.of(tensor._weight, tensor._meta())
        vars(view).update(vars(self))
        return view

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0]._table.device
        with DisableTorchFunctionSubclass():
            return _dispatch(op, args, kwargs)

    # The following methods access the memory without passing through an operator.

    def __copy__(self) -> "OffloadedTensor":
        twin = self.of(self._weight, self._meta())
        vars(twin).update(vars(self))
        return twin.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = self.with_metadata(reading.duplicate(self._table, self.fetch(CPU).clone()))  # aligned, as any copy is
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return savers.reduce(self.with_metadata(self.mapped()), protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<offloaded {self._weight.name}: {tuple(self.shape)}, {self.dtype}, {self.device}>"

    def __format__(self, spec: str) -> str:
        return format(self.fetch(), spec) if self.dim() == 0 else super().__format__(spec)

    def tolist(self) -> Any:
        return self.fetch(CPU).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self.fetch().requires_grad_(self.requires_grad and torch.is_grad_enabled()).numpy(force=force)
        array.flags.writeable = False  # a write to the copy would be lost
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.view_of(writing.expose(self._weight)).__dlpack__(**kwargs)

    def data_ptr(self) -> int:
        return self.view_of(writing.expose(self._weight)).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return writing.expose(self._weight).untyped_storage()

    def apply_(self, function: Callable[..., Any]) -> torch.Tensor:
        return self.copy_(self.fetch().apply_(function))

    def map_(self, other: torch.Tensor, function: Callable[..., Any]) -> torch.Tensor:
        return self.copy_(self.fetch().map_(other.clone(), function))

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        whole = len(args) == 1 and isinstance(args[0], torch.Tensor)
        self.data = args[0] if whole else self.new_empty(0).set_(*args, **kwargs)
        return self

    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        return self.new_empty(0).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def share_memory_(self) -> torch.Tensor:
        raise OffloadError(f"{self._weight.name} is offloaded and cannot be shared. Offload in each process instead.")


@cache
def offloaded_class(original: type[torch.Tensor]) -> type[OffloadedTensor]:
    """The offloaded class for a quantizer's `Parameter` subclass. Libraries check both its bases and its name."""

    def on_real_tensor(name: str) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: getattr(self.with_metadata(self.fetch()), name)(*args, **kwargs)

    namespace: dict[str, Any] = {
        name: getattr(torch.Tensor, name) if name in ("to", "cpu", "cuda", "xpu") else on_real_tensor(name)
        for name, member in vars(original).items()
        if isinstance(member, FunctionType) and not name.startswith("_")
    }
    # Slots keep our attributes out of `__dict__`, which those libraries pass to the class as keywords.
    namespace |= {"__slots__": ("_weight", "_whole"), "_original": original}
    namespace["_propagates"] = original.__torch_function__ is not no_torch_function
    return type(original.__name__, (OffloadedTensor, original), namespace)


def _can_take(offloaded: OffloadedTensor, new: torch.Tensor) -> bool:
    """Whether a module's conversion can assign `new` as the data. Otherwise it replaces the parameter."""
    return new.device == offloaded.device if offloaded._table.closed else not new.is_meta


def _lend(weight: Weight, loans: ExitStack) -> torch.Tensor:
    """The weight's value, valid until `loans` closes. If autograd saves it, the graph gets only a reference."""
    base = loans.enter_context(reading.lend(weight))
    if SavingReferences.needed() and base is not weight.loaded:
        loans.enter_context(saving := SavingReferences())
        saving.add(base, reading.reloader(reading.read_key(weight), weight))
    return base


def _compute(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func is nn.functional.embedding and (rows := _look_up(args[0], args[1])) is not None:
        return rows
    lent: dict[int, tuple[OffloadedTensor, torch.Tensor]] = {}
    with ExitStack() as loans:

        def borrow(offloaded: OffloadedTensor) -> torch.Tensor:
            if id(offloaded) not in lent:
                real = offloaded.view_of(_lend(offloaded._weight, loans))
                if offloaded._original is nn.Parameter:
                    real = as_used(offloaded, real, torch.Tensor)
                else:
                    real = offloaded.with_metadata(real)
                lent[id(offloaded)] = offloaded, real
            return lent[id(offloaded)][1]

        def keep_out_of_slot(result: torch.Tensor) -> torch.Tensor:
            for offloaded, real in lent.values():
                if result is real:
                    return offloaded
                if is_alias_of(result, real):  # a view that no schema declares, such as `einsum` may return
                    if result.dtype != real.dtype:
                        return result.clone()
                    offset = offloaded.storage_offset() + result.storage_offset() - real.storage_offset()
                    return offloaded.as_strided(result.shape, result.stride(), offset)
            return result

        args, kwargs = tree_map_only(OffloadedTensor, borrow, (args, kwargs))
        if not lent:  # the offloaded tensor is inside a container that only torch can open
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        result = tree_map_only(torch.Tensor, keep_out_of_slot, func(*args, **kwargs))
        forget_autocast_copies()
        del args, kwargs
        lent.clear()
        return result


def _look_up(indices: torch.Tensor, table: torch.Tensor) -> torch.Tensor | None:
    """An embedding lookup that reads only the rows it needs, if the plan says so for this table."""
    if not isinstance(table, OffloadedTensor) or not table._whole or not table.is_contiguous():
        return None
    if not reading.is_read_by_row(table._weight):
        return None
    rows, positions = indices.cpu().unique(return_inverse=True)
    if len(rows) and not (rows[0] >= 0 and rows[-1] < len(table)):
        raise IndexError(f"index out of range for {table._weight.name}, which has {len(table)} rows")
    found = as_used(table, reading.rows(table._weight, rows.tolist()), torch.Tensor)
    return nn.functional.embedding(positions.to(found.device), found)


def _dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if op.is_view and is_composite(op):  # under inference mode these are not decomposed before dispatch
        return decompose(op, *args, **kwargs)
    if op is MAY_ASSIGN_DATA:
        return _may_assign(*args)
    if isinstance(first, OffloadedTensor):
        weight = first._weight
        if op.is_view and op not in (aten._conj.default, aten._neg_view.default):
            views = op(*tree_map_only(OffloadedTensor, OffloadedTensor._meta, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda view: OffloadedTensor.of(weight, view), views)
        if op is aten._to_copy.default and kwargs.get("device") == _META:
            return op(first._meta(), **kwargs)
        if op is aten._to_copy.default and _is_plain_cast(first, kwargs):
            with weight.lock.if_free() as locked:
                if locked and weight.loaded is None:
                    return OffloadedTensor.of(commits.cast(weight, kwargs["dtype"]))
        if op.overloadpacket in operators.METADATA_READERS:
            return op(first._meta(), *args[1:], **{**kwargs, "device": kwargs.get("device") or weight.table.device})
        if op is aten.detach_.default:
            return first
        if torch.Tag.inplace_view in op.tags:
            raise OffloadError(f"{op} cannot change the offloaded weight {weight.name}. Assign to its `.data` instead.")
    return _run(op, args, kwargs)


def _may_assign(target: torch.Tensor, new: torch.Tensor) -> bool:
    """Torch calls this before `target.data = new`, which would give a plain tensor no data if `new` is offloaded."""
    if isinstance(new, OffloadedTensor) and not isinstance(target, OffloadedTensor):
        raise OffloadError(
            f"The offloaded weight {new._weight.name} cannot be a plain tensor's `.data`. Use a clone()."
        )
    with DisableTorchFunctionSubclass():
        return decompose(MAY_ASSIGN_DATA, target, new)


def explain_assignments() -> Callable[[], None]:
    """Give `plain.data = offloaded` a clear error in the whole process. Returns the function that undoes that.

    Outside inference mode torch refuses the assignment itself, with an error that names nothing.
    """
    return override_kernel(MAY_ASSIGN_DATA, _may_assign, "AutogradMeta")


def _is_plain_cast(source: OffloadedTensor, kwargs: dict[str, Any]) -> bool:
    dtype = kwargs.get("dtype") or source.dtype
    return (
        dtype != source.dtype
        and dtype.is_floating_point
        and source.dtype.is_floating_point
        and kwargs.get("device") in (None, source.device, torch.device(source.device.type))
        and kwargs.get("memory_format") in (None, torch.preserve_format)
        and source._whole
        and is_dense(source)
    )


def _run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on real tensors, and store what it wrote."""
    operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, OffloadedTensor)]
    written = {arg._weight for arg in operators.written_arguments(op, args, kwargs) if isinstance(arg, OffloadedTensor)}
    bases: dict[Weight, torch.Tensor] = {}
    # Take the locks that writes must wait for first, before a read takes one that happens to be free.
    with lock_all(weight.lock for weight in written) as loans:
        # The written weights come first and so end last: the reads must be checked before a write is stored.
        for weight in sorted(dict.fromkeys(each._weight for each in operands), key=lambda each: each not in written):
            if weight in written:
                uses = [offloaded for offloaded in operands if offloaded._weight is weight]
                replaces = op.overloadpacket in operators.OVERWRITERS and len(uses) == 1 and uses[0]._whole
                bases[weight] = loans.enter_context(writing.edit(weight, blank=replaces))
            else:
                bases[weight] = _lend(weight, loans)
        reals = {id(offloaded): offloaded.view_of(bases[offloaded._weight]) for offloaded in operands}
        args, kwargs = tree_map_only(OffloadedTensor, lambda offloaded: reals[id(offloaded)], (args, kwargs))
        originals = {id(reals[id(offloaded)]): offloaded for offloaded in operands}
        result = tree_map_only(torch.Tensor, lambda out: originals.get(id(out), out), op(*args, **kwargs))
        del args, kwargs
        reals.clear()
        bases.clear()
        return result
