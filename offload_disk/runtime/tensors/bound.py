"""The classes of a weight while it is bound. They have real memory, and every write to them is noticed.

A write in place raises the tensor's version, which the binding compares afterwards. Torch gives `.data` a version of
its own, so these classes return `detach()` instead, and so do their views. Layerwise casting assigns `weight.to(dtype)`
to `.data` around every call; that is recognised as a cast, which needs no new bytes in the store.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from offload_disk.runtime.tensors.offloaded_tensor import OffloadedTensor, given_attributes
from offload_disk.runtime.weights.writing import is_same
from offload_disk.torch_private import is_alias_of, no_torch_function, set_data

_VIEW_METHODS = (
    "__getitem__", "as_strided", "chunk", "detach", "diagonal", "expand", "flatten", "movedim", "narrow", "permute",
    "reshape", "select", "split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze", "view", "view_as",
)  # fmt: skip


class BoundTensor(torch.Tensor):
    __torch_function__ = no_torch_function

    @property
    def casts(self) -> tuple[torch.dtype, ...]:
        """The casts since it was bound. They are kept on the storage, because `__dict__` is the offloaded tensor's."""
        return getattr(self.untyped_storage(), "_casts", ())

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if new is self:
            return
        if isinstance(new, OffloadedTensor):
            new = new.fetch()
        if is_same(self, new):
            return
        if not new.is_inference() and getattr(new, "_cast_of", None) == (id(self), self.data_ptr(), new._version):
            new.untyped_storage()._casts = (*self.casts, new.dtype)  # type: ignore[attr-defined]
        else:
            torch.autograd.graph.increment_version(self)
        set_data(self, new)

    def numpy(self, *, force: bool = False) -> Any:
        array = torch.Tensor.numpy(self, force=force)
        array.flags.writeable = False  # a write would raise no version
        return array

    @property
    def grad(self) -> None:  # type: ignore[override]
        return None

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.to(*args, **kwargs)
        out = torch.Tensor.to(self, *args, **kwargs)
        is_cast = out.dtype != self.dtype and out.is_floating_point() and self.is_floating_point()
        if is_cast and out.device == self.device and out.stride() == self.stride():
            out._cast_of = id(self), self.data_ptr(), out._version  # type: ignore[attr-defined]
        return out

    def _plain(self) -> torch.Tensor:
        plain = torch.Tensor.detach(self).clone()
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(plain).update(given_attributes(self))
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._plain()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)


class BoundParameter(BoundTensor, nn.Parameter):
    pass


class BoundBuffer(BoundTensor):
    pass


def _with_watched_views(method: Callable[..., Any]) -> Callable[..., Any]:
    def watched(self: BoundTensor, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if isinstance(result, tuple):
            return tuple(part.as_subclass(BoundBuffer) for part in result)
        return result.as_subclass(BoundBuffer) if result is not self and is_alias_of(result, self) else result

    return watched


for _name in _VIEW_METHODS:
    setattr(BoundTensor, _name, _with_watched_views(getattr(torch.Tensor, _name)))
for _name in ("T", "mT"):
    setattr(BoundTensor, _name, property(_with_watched_views(getattr(torch.Tensor, _name).__get__)))

UNWATCHED: dict[type[torch.Tensor], type[torch.Tensor]] = {BoundParameter: nn.Parameter, BoundBuffer: torch.Tensor}
