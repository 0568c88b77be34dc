"""The function mode that records what can be computed in chunks, and the tensors that it returns meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from offload_disk.activations.fakes import FakeTensor, Layouts, storage_of, tensor_without_memory, unobserved
from offload_disk.activations.tokens import rules
from offload_disk.activations.tokens.graph import (
    Cost,
    Node,
    Operand,
    Window,
    is_dense,
    next_index,
    only_used_columns,
    view_of,
)
from offload_disk.activations.tokens.probes import Quantized, ignores_positions, probe_quantized
from offload_disk.activations.tokens.rules import Arguments, Attention, Rows, Rule
from offload_disk.activations.tokens.sweeps import Chunks, Sweeper, ancestors, autocast_dtype, bring_back
from offload_disk.activations.trees import map_leaves, map_tensors, tensors_in
from offload_disk.torch_private import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    set_data,
    swap_implementations,
)

current: ContextVar["Deferral | None"] = ContextVar("deferral", default=None)
"""The deferral of the model call that this thread is in."""

_SDPA = Attention(functional.scaled_dot_product_attention, token_axis=2, head_axis=1)
_SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
_BACKEND_ARGUMENTS = {"query", "key", "value", "attn_mask", "dropout_p", "scale", "enable_gqa"}


@dataclass
class _Contents:
    """What a deferred tensor and its views share. A write in place gives them a new node."""

    node: Node
    deferral: "Deferral"


class DeferredTensor(Tensor):
    """Has no memory. When its value is computed, the same object becomes a plain tensor."""

    contents: _Contents
    meta: Tensor
    """A view of the node's layout."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached where the mode is not in force, as on another thread."""
        if function not in rules.METADATA:
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tensor, cls):
                    tensor.contents.deferral.compute(tensor)
        with DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} was given a tensor that is not computed yet. Set max_activation_memory=None.")


class Deferral(TorchFunctionMode):
    """Serves one call of a model."""

    is_internal = True  # It changes no result, so it stops no saving.

    def __init__(self, chunks: Chunks, on_chunked: Callable[[], None], *, sample: bool = False) -> None:
        super().__init__()
        self._sweeper = Sweeper(chunks, self._live_nodes, sample=sample)
        self._on_chunked = on_chunked
        self._deferred: WeakValueDictionary[int, DeferredTensor] = WeakValueDictionary()
        self._activations: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """The tensors that come from the model's inputs. Work on the others, such as unpacking weights, is not cut."""
        self._layouts = Layouts()
        self._paused = self._in_block = False

    def run(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a model."""
        self._note_activations((args, kwargs))
        token = current.set(self)
        try:
            with self, self._computed_on_exit():
                return forward(*args, **kwargs)
        finally:
            current.reset(token)

    def run_block(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a block of the model. All its work is done when it returns, so its weights may leave."""
        if self._in_block or self._paused:
            return self.run_layer(forward, args, kwargs)
        self.compute((args, kwargs))
        self._note_activations((args, kwargs))
        before, self._in_block = self._sweeper.split_sweeps, True
        try:
            with self._computed_on_exit():
                result = forward(*args, **kwargs)
        finally:
            self._in_block = False
        if self._sweeper.split_sweeps > before:
            self._on_chunked()
        return self._note_activations(result)

    def run_layer(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a module whose weights leave when it returns. What is still to be computed keeps a copy of them."""
        first = next_index()
        result = forward(*args, **kwargs)
        with self._pause():
            for node in ancestors(self._live_nodes(first)):
                for operand in node.operands if node.index > first else ():
                    if operand.borrowed:
                        operand.source = operand.layout = operand.whole().clone()
                        operand.borrowed, operand.version = False, None
        return result

    def run_whole(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call something with whole tensors, and defer nothing inside it."""
        self.compute((args, kwargs))
        with self._pause():
            return self._note_activations(forward(*args, **kwargs))

    def attend(self, kernel: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call an attention backend, whose tensors are laid out as batch, tokens, heads, width."""
        if self._paused:
            return kernel(**arguments)
        with self._pause():
            query, key, mask = arguments["query"], arguments["key"], arguments.get("attn_mask")
            given = {name for name, value in arguments.items() if value is not None and value is not False}
            is_usual = given <= _BACKEND_ARGUMENTS and isinstance(mask, Tensor | None) and query.ndim == 4
            if (
                is_usual
                and self._may_defer(tensors_in(arguments))
                and ignores_positions(kernel, query.shape[1], key.shape[1], key.shape[3], query.dtype, query.device)
                and (result := self._defer_attention(Attention(kernel, token_axis=1, head_axis=2), arguments))
                is not None
            ):
                return result
        return self.run_whole(kernel, (), arguments)

    def compute(self, tree: Any) -> None:
        """Turn the deferred tensors among these into plain ones."""
        if nodes := [each.contents.node for each in tensors_in(tree) if isinstance(each, DeferredTensor)]:
            self._compute(nodes)

    def _compute(self, nodes: list[Node]) -> None:
        if any(node.value is None and not node.operands for node in nodes):
            raise RuntimeError("This tensor was never computed, because the call that made it failed.")
        before = self._sweeper.split_sweeps
        with self._pause(), torch.no_grad():
            self._sweeper.compute(list(dict.fromkeys(nodes)))
            for tensor in list(self._deferred.values()):
                if (node := tensor.contents.node).value is not None:
                    bring_back(node)
                    del self._deferred[id(tensor)]
                    _become(tensor, view_of(node, tensor.meta).detach())
        if self._sweeper.split_sweeps > before and not self._in_block:
            self._on_chunked()

    def _live_nodes(self, first: int = -1) -> list[Node]:
        return [node for tensor in list(self._deferred.values()) if (node := tensor.contents.node).index > first]

    @contextmanager
    def _computed_on_exit(self) -> Iterator[None]:
        first = next_index()
        try:
            yield
            self._compute(self._live_nodes(first))
        except BaseException:
            for node in ancestors(self._live_nodes(first)):
                if node.index > first:
                    node.forget()  # A traceback holds the tensors, which must not hold the weights.
            raise

    @contextmanager
    def _pause(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def _note_activations(self, tree: Any) -> Any:
        for tensor in tensors_in(tree):
            self._activations[id(tensor)] = tensor
        return tree

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or function in rules.METADATA:
            return function(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        is_activation = any(id(tensor) in self._activations for tensor in tensors)
        if is_activation and self._may_defer(tensors) and kwargs.get("out") is None:
            with suppress(TypeError):  # The arguments are not those that the rule knows.
                if (result := self._defer(function, args, kwargs)) is not None:
                    return None if function is Tensor.__setitem__ else result
        self.compute(tensors)
        if rules.may_write(function, kwargs) and not _only_recasts(function, args):
            is_method = getattr(Tensor, getattr(function, "__name__", ""), None) is function
            self._compute_readers(tensors[:1] if is_method else tensors)
        result = function(*args, **kwargs)
        if is_activation:
            self._note_activations(args[0] if function is Tensor.__setitem__ else result)
        return result

    def _may_defer(self, tensors: list[Tensor]) -> bool:
        with DisableTorchFunction():
            if any(each.layout != torch.strided or each.is_nested for each in tensors):
                return False
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
                return False
            return any(
                isinstance(each, DeferredTensor)
                or (id(each) in self._activations and max(each.shape, default=0) > self._sweeper.chunks.tokens)
                for each in tensors
            )

    def _compute_readers(self, written: list[Tensor]) -> None:
        """Compute all that reads these tensors, before they change."""
        live = self._live_nodes()
        readers: set[Node] = set()
        with DisableTorchFunction():
            storages = [_memory_of(each) for each in written] if live else []
            for node in ancestors(live):
                for operand in node.operands:
                    source = operand.source.value if isinstance(operand.source, Node) else operand.source
                    if operand.pending in readers or (
                        source is not None and any(_memory_of(source) is each for each in storages)
                    ):
                        readers.add(node)
        if readers:
            self._compute([node for node in live if node in readers])

    def _defer(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The deferred result, or None if the function must be computed now."""
        first = args[0] if args else None
        if function in rules.VIEWS:
            return self._view(function, args, kwargs) if isinstance(first, DeferredTensor) else None
        if function in rules.FACTORIES and not tensors_in((args[1:], kwargs)):
            return function(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        if function is Tensor.__setitem__ and isinstance(first, DeferredTensor):
            target = self._view(Tensor.__getitem__, args[:2], {})
            write = Tensor.copy_ if isinstance(args[2], Tensor) else Tensor.fill_
            return None if target is None else self._write(write, (target, args[2]), {})
        if function in rules.WRITES or (kwargs.get("inplace") and function in rules.RULES):
            return self._write(function, args, kwargs)
        if function is functional.dropout:
            return None if kwargs["training"] and kwargs["p"] else first
        if function is Tensor.contiguous and not kwargs:
            return first if args[0].is_contiguous() else self._contiguous(args[0])
        if function in rules.CASTS:
            return self._cast(function, args, kwargs)
        if function is _SDPA.kernel:
            return self._defer_attention(_SDPA, dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs)
        if function in rules.CONCATENATIONS:
            function, kwargs = rules.concatenate, {"dim" if name == "axis" else name: v for name, v in kwargs.items()}
        if function is functional.linear and len(args) > 1 and not is_dense(args[1]):
            kind = probe_quantized(args[0], args[1])
            if kind is Quantized.NEVER:
                return None
            args = (first, args[1].dequantize() if kind is Quantized.UNPACKED else args[1], *args[2:])
        elif not all(map(is_dense, tensors_in((args, kwargs)))):
            return None
        name = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", None)
        if (rule := rules.RULES.get(function) or rules.CUSTOM_OPERATORS.get(name or "")) is None:
            return None
        return self._record(function, rule, args, kwargs, self._layouts.of(function, args, kwargs))

    def _defer_attention(self, attention: Attention, arguments: dict[str, Any]) -> Tensor | None:
        query, key, value = (arguments[name] for name in ("query", "key", "value"))
        if query.ndim != 4 or len(query) != len(key):
            return None
        casts = attention is _SDPA and query.dtype != torch.float64
        shape = len(query), query.shape[attention.token_axis], query.shape[attention.head_axis], value.shape[-1]
        with unobserved():
            layout = torch.empty(shape, dtype=(casts and autocast_dtype(query.device)) or query.dtype, device="meta")
            layout = layout.transpose(1, attention.token_axis)
        return self._record(attention, Rule(attention.cut, Cost.ATTENTION), (), arguments, (layout, query.device))

    def _contiguous(self, tensor: Tensor) -> Tensor | None:
        arguments = (tensor,), {"memory_format": torch.contiguous_format}
        return self._record(Tensor.clone, Rule(rules.pointwise), *arguments, self._layouts.of(Tensor.clone, *arguments))

    def _cast(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        tensor, inferred = args[0], self._layouts.of(function, args, kwargs)
        if inferred is None or inferred[1] != tensor.device or kwargs.keys() - {"dtype", "device", "non_blocking"}:
            return None
        if sum(isinstance(each, bool) for each in args) > 1:  # The second flag asks for a copy.
            return None
        if (dtype := inferred[0].dtype) == tensor.dtype:
            return tensor
        return self._record(Tensor.to, Rule(rules.pointwise), (tensor, dtype), {}, inferred)

    def _view(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        takes_tensor = function in (Tensor.view_as, Tensor.expand_as, Tensor.reshape_as)
        if not takes_tensor and tensors_in((args[1:], kwargs)):
            return None
        if function is Tensor.__getitem__ and not _is_basic(args[1]):
            return None
        with unobserved():
            others = map_tensors(lambda other: torch.empty(other.shape, device="meta"), args[1:])
            views = function(base.meta, *others, **kwargs)
            is_view = all(storage_of(view) is storage_of(base.meta) for view in tensors_in(views))
        if not is_view:  # a `reshape` or a `flatten` that must copy
            copy = self._contiguous(base)
            return None if copy is None else self._view(function, (copy, *args[1:]), kwargs)
        return map_tensors(partial(self._tensor, base.contents), views)

    def _write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        target = args[0]
        if not isinstance(target, DeferredTensor) or self._layouts.of(function, args, kwargs) is None:
            return None
        old = target.contents.node
        with unobserved():
            window = Window.of(old, target.meta)
            if window is None or target.shape[window.axis] != old.length:
                return None
            others, options = rules.pointwise(window.axis, target.shape, *args[1:], **kwargs)
        before = Operand(old, old.layout, old.axis, window=Window.of(old, old.layout))
        others, options = self._operands((others, options))
        write = partial(_written, function, window, old.order)
        target.contents.node = Node(
            old.layout,
            old.axis,
            old.device,
            write,
            ((before, *others), options),
            Cost.LITTLE,
            autocast_dtype(old.device),
        )
        return target

    def _record(
        self,
        function: Callable[..., Tensor],
        rule: Rule,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inferred: tuple[Tensor, torch.device] | None,
    ) -> Tensor | None:
        """Record a function along the axis that suits its deferred arguments, or else along the longest."""
        if inferred is None:
            return None
        layout, device = inferred
        with unobserved():
            if not (layout.is_floating_point() or layout.is_complex()) or not layout.numel():
                return None
            choices = []
            for axis, length in enumerate(layout.shape):
                if length > 1 and (cut := rule.cut(axis, layout.shape, *args, **kwargs)):
                    followed = _deferred_rows(cut)
                    if followed or axis < layout.ndim - 1:
                        choices.append((followed, length, axis, cut))
            if not choices:
                return None
            followed, length, axis, cut = max(choices, key=lambda choice: choice[:3])
            deferred = sum(each.numel() for each in tensors_in((args, kwargs)) if isinstance(each, DeferredTensor))
            if length <= self._sweeper.chunks.tokens and not deferred:
                return None
            if deferred - followed > layout.numel() and rule.cost is Cost.LITTLE:
                return None  # A statistic of all tokens. Computed now, it does not keep them.
        node = Node(layout, axis, device, function, self._operands(cut), rule.cost, autocast_dtype(device))
        return self._tensor(_Contents(node, self), layout)

    def _operands(self, arguments: Arguments) -> Arguments:
        def operand(given: Rows | Tensor) -> Operand:
            tensor, axis, offset = (
                (given.tensor, given.axis, given.offset) if isinstance(given, Rows) else (given, None, 0)
            )
            if not isinstance(tensor, DeferredTensor):
                version = None if tensor.is_inference() else tensor._version
                # Layerwise casting assigns other data to a weight as soon as its layer returns.
                alias = Tensor.detach(tensor) if _memory_of(tensor) is not tensor else tensor
                return Operand(alias, alias, axis, offset, None, id(tensor) not in self._activations, version)
            node, view = only_used_columns(tensor.contents.node, tensor.meta)
            window = Window.of(node, view)
            return Operand(node, view, axis, offset, window if window and window.axis == axis else None)

        return map_leaves(operand, arguments, Rows | Tensor)

    def _tensor(self, contents: _Contents, meta: Tensor) -> DeferredTensor:
        tensor = tensor_without_memory(DeferredTensor, meta, contents.node.device)
        tensor.contents, tensor.meta = contents, meta
        self._deferred[id(tensor)] = self._activations[id(tensor)] = tensor
        return tensor


def _deferred_rows(arguments: Arguments) -> int:
    """The elements of the deferred arguments that are cut along their own rows, and so need not be whole."""
    cut: list[Rows] = []
    map_leaves(cut.append, arguments, Rows)
    deferred = [(each.tensor, each.axis) for each in cut if isinstance(each.tensor, DeferredTensor)]
    windows = [(Window.of(tensor.contents.node, tensor.meta), axis) for tensor, axis in deferred]
    return sum(window.layout.numel() for window, axis in windows if window and window.axis == axis)


def _written(function: Any, window: Window, order: list[int], before: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Some rows of a node, after a write to a view of it."""
    after = before.permute(order).clone(memory_format=torch.contiguous_format)
    function(window.over(after.view(-1)), *args, **kwargs)
    return after.movedim(tuple(range(len(order))), order)


def _is_basic(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    bounds = [each for part in parts for each in ((part.start, part.stop) if isinstance(part, slice) else (part,))]
    return all(each is None or each is Ellipsis or type(each) is int for each in bounds)


def _memory_of(tensor: Tensor) -> object:
    is_wrapper = not isinstance(tensor, FakeTensor) and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    with DisableTorchFunction():
        return tensor if is_wrapper or tensor.layout != torch.strided else storage_of(tensor)


def _only_recasts(function: Any, args: Sequence[Any]) -> bool:
    """Layerwise casting gives a weight other data, and the runtime compares addresses. Neither changes the old data."""
    is_about_data = function in (set_data, Tensor.data_ptr, Tensor.untyped_storage)
    return is_about_data and isinstance(args[0], torch.nn.Parameter) and _memory_of(args[0]) is not args[0]


def _become(tensor: DeferredTensor, plain: Tensor) -> None:
    """Whoever holds the deferred tensor now holds the plain one."""
    del tensor.contents, tensor.meta
    vars(tensor).update(vars(plain))
    swap_implementations(tensor, plain)
    tensor.__class__, plain.__class__ = type(plain), type(tensor)  # type: ignore[assignment]
