"""Records the operators that a model applies to large tensors, instead of running them.

The model gets a `DeferredTensor`, which has no memory. An operator without a rule gets its inputs whole, and runs as it
is. A recorded operator keeps a copy of its weights, since an offloaded weight is bound only during its own `forward`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from offload_disk.activations.autoencoders.graph import Node, Shares
from offload_disk.activations.autoencoders.rules import (
    STARTERS,
    Arguments,
    Call,
    Window,
    aten,
    cuts_all_inputs,
    rule_for,
)
from offload_disk.activations.autoencoders.values import Values, Variable
from offload_disk.activations.trees import map_leaves, map_tensors, tensors_in
from offload_disk.torch_private import (
    DisableTorchDispatch,
    OpOverload,
    TorchDispatchMode,
    decompose,
    is_composite,
    make_wrapper_subclass,
    no_torch_function,
)

_MADE_OF_STARTERS = "conv", "concat", "pad", "upsample", "_upsample"


class DeferredTensor(Tensor):
    """Outside the call that made it, for example where a hook kept it, it acts as the plain tensor."""

    _owner: Values
    _variable: Variable
    __torch_function__ = no_torch_function

    def __new__(cls, values: Values, variable: Variable, device: torch.device) -> "DeferredTensor":
        layout = variable.layout
        self: DeferredTensor = make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
        )
        self._owner, self._variable = values, variable
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _run_whole(op, args, kwargs or {})


def _on_whole_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(whole(self), name)(*args, **kwargs)


# These reach for the memory without passing through an operator.
for _name in "numpy tolist data_ptr untyped_storage __array__ __dlpack__ __deepcopy__ __reduce_ex__ __repr__".split():  # noqa: SIM905
    setattr(DeferredTensor, _name, _on_whole_tensor(_name))


def whole(tensor: Tensor) -> Tensor:
    """The plain tensor that a deferred one stands for."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    # An operator without a rule has it computed inside the dispatcher, where neither autocast nor `Deferral` applies.
    tensor.as_strided((), ())
    return _whole(tensor)


def _whole(tensor: DeferredTensor) -> Tensor:
    return tensor._owner.whole(tensor._variable)


def _node(tensor: Tensor) -> Node | None:
    value = tensor._variable.value if isinstance(tensor, DeferredTensor) else None
    return value if isinstance(value, Node) else None


def _plain(tensor: Tensor) -> Tensor:
    return _whole(tensor) if isinstance(tensor, DeferredTensor) else tensor


def _run_whole(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = op(*map_tensors(_plain, args), **map_tensors(_plain, kwargs))
    if torch.Tag.inplace_view in op.tags and isinstance(args[0], DeferredTensor):
        with DisableTorchDispatch():
            args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
    return result


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> Arguments:
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters if not parameter.kwarg_only}
    return defaults | {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs


@cache
def _out_of_place(op: Any) -> Any:
    """The operator that returns what a pointwise one writes to its first argument, or None."""
    name, _, overload = op.__name__.partition(".")
    other = getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
    return other if other is not None and torch.Tag.pointwise in other.tags else None


class Deferral(TorchDispatchMode):
    """Defers the operators that have a rule, from the first convolution or the like that meets a large tensor."""

    is_internal = True
    supports_higher_order_operators = True

    def __init__(self, shares: Shares, on_chunked: Callable[[], None]) -> None:
        super().__init__()
        self._small, self._on_chunked = shares.small, on_chunked
        self._values = Values(shares)
        self._layouts: dict[str, Any] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):  # such as flex attention
            return op(*map_tensors(_plain, args), **map_tensors(_plain, kwargs))
        if op.__name__.startswith("new_") and _node(args[0]):  # It takes only the dtype and the device.
            return op(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        has_nodes = DeferredTensor in types and any(map(_node, tensors_in((args, kwargs))))
        if (has_nodes or op.__name__.startswith(_MADE_OF_STARTERS)) and is_composite(op):
            with self:  # In inference mode, operators arrive here before torch has taken them apart.
                return decompose(op, *args, **kwargs)
        if has_nodes or op.overloadpacket in STARTERS:
            handle = self._group_norm if op is aten.native_group_norm.default else self._defer
            handle = self._write if op._schema.is_mutable else handle
            if (result := handle(op, _by_name(op, args, kwargs))) is not None:
                return result
        if op._schema.is_mutable:
            arguments = _by_name(op, args, kwargs)
            written = [arguments.get(p.name) for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]
            for tensor in tensors_in(written):
                self._values.before_write(_plain(tensor))
        if op is aten.convolution.default and not types:
            return _convolve(_by_name(op, args, kwargs))
        return _run_whole(op, args, kwargs) if DeferredTensor in types else op(*args, **kwargs)

    def _defer(self, op: Any, arguments: Arguments) -> Any:
        """The operator's deferred result, or None if it must run whole."""
        given = tensors_in(arguments)
        candidates = given if cuts_all_inputs(op) else given[:1]
        if (rule := rule_for(op)) is None or (layouts := self._lay_out(op, arguments)) is None:
            return None
        outputs = tensors_in(layouts)
        if isinstance(layouts, Tensor) and not layouts.numel() and _node(given[0]):
            return torch.empty(layouts.shape, dtype=layouts.dtype, device=arguments.get("device") or given[0].device)
        lead = max(candidates, key=lambda tensor: (_node(tensor) is not None, tensor.numel()))
        if (axis := self._axis(op, lead, outputs[0])) is None or arguments.get("device") not in (None, lead.device):
            return None
        windows = [
            rule(Call(arguments, lead.shape, axis, output.shape)) if output.numel() else None for output in outputs
        ]
        if any(
            window is None or output.shape[window.axis] < 2 for window, output in zip(windows, outputs, strict=True)
        ):
            return None
        from_end = axis - lead.ndim
        cut = {id(x): x for x in candidates if x.ndim >= -from_end and x.shape[from_end] == lead.shape[axis]}
        for tensor in given:
            if id(tensor) not in cut:
                _plain(tensor)
        if any((node := _node(x)) and node.axis - x.ndim != from_end for x in cut.values()):
            return None
        if not cuts_all_inputs(op) and any(x is lead for x in given[1:]):
            return None
        is_view = op.is_view or op is aten._unsafe_view.default
        is_costly = op.overloadpacket is aten.convolution
        if is_costly:
            self._values.compute_if_due()
            self._on_chunked()
        inputs = [_node(x) or self._values.borrow(_plain(x), x.ndim + from_end) for x in cut.values()]
        slots = {key: _Slot(index) for index, key in enumerate(cut)}
        template = map_tensors(lambda x: slots.get(id(x)) or _plain(x).clone(), arguments)
        copied = sum(tensor.nbytes for tensor in tensors_in(template))
        viewed = lead._variable if is_view and isinstance(lead, DeferredTensor) else None
        results = []
        for index, (output, window) in enumerate(zip(outputs, windows, strict=True)):
            assert window is not None
            # A residual connection delays as many rows again as the convolutions beside it look ahead.
            overhead = copied + inputs[0].nbytes // inputs[0].height * window.halo * 3 // 2
            compute = _on_strips(op, template, window, index)
            node = Node(output.shape, output.dtype, lead.device, window, inputs, compute, overhead, is_costly)
            results.append(DeferredTensor(self._values, self._values.add(node, output, viewed), lead.device))
        return results[0] if isinstance(layouts, Tensor) else type(layouts)(results)

    def _axis(self, op: Any, lead: Tensor, output: Tensor) -> int | None:
        """A plain picture or video is cut along its height, and a sound along its time."""
        if node := _node(lead):
            return node.axis
        is_sound = lead.ndim == 3 and op.overloadpacket is aten.convolution
        if (
            op.overloadpacket in STARTERS
            and (lead.ndim > 3 or is_sound)
            and max(lead.nbytes, output.nbytes) > self._small
        ):
            return max(lead.ndim - 2, 2) if lead.shape[max(lead.ndim - 2, 2)] > 1 else None
        return None

    def _lay_out(self, op: Any, arguments: Arguments) -> Any:
        """The operator's results as meta tensors, or None if it rejects its arguments."""

        def meta(tensor: Tensor) -> Tensor:
            if _node(tensor) and isinstance(tensor, DeferredTensor):
                return tensor._variable.layout
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

        # Most meta kernels are written in Python, and a video's decoder repeats the same calls for each frame.
        key = repr((op, map_tensors(lambda x: (x.shape, x.stride(), x.storage_offset(), x.dtype), arguments)))
        if op.is_view or key not in self._layouts:
            on_meta = {"device": torch.device("meta")} if "device" in arguments else {}
            try:
                with DisableTorchDispatch():
                    self._layouts[key] = op(**map_tensors(meta, arguments) | on_meta)
            except Exception:  # The operator then runs whole, and raises its own error if there is one.
                return None
        return self._layouts[key]

    def _write(self, op: Any, arguments: Arguments) -> Tensor | None:
        """A write to a tensor that shares its memory with no other only gives its variable a new value."""
        target, pure = arguments.get("self"), _out_of_place(op)
        if pure is None or not isinstance(target, DeferredTensor) or not _node(target):
            return None
        if self._values.has_aliases(target._variable) or (result := self._defer(pure, arguments)) is None:
            return None
        if result.shape != target.shape or result.dtype != target.dtype or not _node(target):
            return None
        target._variable.value = result._variable.value
        return target

    def _group_norm(self, op: Any, arguments: Arguments) -> tuple[Tensor, Tensor, Tensor] | None:
        """Takes the statistics of all strips first. What is left of the norm is pointwise."""
        tensor, groups = arguments["input"], arguments["group"]
        weight, bias = (x if x is None else _plain(x) for x in (arguments["weight"], arguments["bias"]))
        if (node := _node(tensor)) is None or node.axis < 2:
            return None
        dtype, parts = torch.promote_types(tensor.dtype, torch.float32), []

        def measure(rows: Tensor, start: int) -> None:
            grouped = rows.unflatten(1, (groups, -1))
            dims = tuple(range(2, grouped.ndim))
            mean = grouped.mean(dims, keepdim=True, dtype=dtype)
            variance = (grouped - mean).square_().mean(dims)
            parts.append((rows.shape[node.axis] / node.height, mean.flatten(1), variance))

        self._values.scan(node, measure)
        mean = torch.stack([share * part_mean for share, part_mean, _ in parts]).sum(0)
        variances = [share * (variance + (part_mean - mean) ** 2) for share, part_mean, variance in parts]
        inverse_deviation = (torch.stack(variances).sum(0) + arguments["eps"]).rsqrt()
        scale = inverse_deviation.repeat_interleave(tensor.shape[1] // groups, 1)
        scale = scale if weight is None else scale * weight
        shift = -mean.repeat_interleave(tensor.shape[1] // groups, 1) * scale
        shift = shift if bias is None else shift + bias
        shape = *scale.shape, *[1] * (tensor.ndim - 2)
        with self:
            return torch.addcmul(shift.view(shape), tensor, scale.view(shape)).to(tensor.dtype), mean, inverse_deviation


class _Slot:
    """The place of a cut input among an operator's recorded arguments."""

    def __init__(self, index: int) -> None:
        self.index = index


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.clone(memory_format=torch.contiguous_format)


def _convolve(arguments: Arguments) -> Tensor:
    """For a strip of a video, torch's CPU path would pick a slow kernel that copies its input 27 times."""
    strip, onednn = arguments["input"], torch.backends.mkldnn
    is_plain = all(type(x).__torch_dispatch__ is Tensor.__torch_dispatch__ for x in tensors_in(arguments))
    if is_plain and strip.is_cpu and strip.ndim == 5 and onednn.is_available() and onednn.enabled:
        is_supported = strip.dtype == torch.float32 or (
            strip.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        )
        if is_supported and not arguments["transposed"] and arguments["weight"].dtype == strip.dtype:
            names = "weight", "bias", "padding", "stride", "dilation", "groups"
            return torch.mkldnn_convolution(_contiguous(strip), *(arguments[name] for name in names))
    return aten.convolution.default(**arguments)


def _on_strips(op: Any, template: Arguments, window: Window, output: int) -> Callable[[list[Tensor], int, int], Tensor]:
    def compute(inputs: list[Tensor], start: int, stop: int) -> Tensor:
        arguments = map_leaves(lambda slot: inputs[slot.index], template, _Slot)
        arguments |= window.adjust(arguments, start, stop)
        if op.overloadpacket in (aten.view, aten._unsafe_view):  # A strip has other strides than the whole.
            arguments["self"] = _contiguous(arguments["self"])
        rows = _convolve(arguments) if op is aten.convolution.default else tensors_in(op(**arguments))[output]
        return (
            rows
            if rows.shape[window.axis] == stop - start
            else rows.narrow(window.axis, window.skip(start), stop - start)
        )

    return compute
