"""Where a model's call, its blocks and its attention backends meet the deferral."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from offload_disk.activations.fakes import is_simulating
from offload_disk.activations.tokens.deferral import current


def blocks_of(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the model's outermost lists, with their paths."""
    for name, child in model.named_children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(model, nn.ModuleList) and not is_list:
            if next(child.children(), None) is not None:
                yield path + name, child
        else:
            yield from blocks_of(child, f"{path}{name}.")


def call_block(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    deferral = current.get()
    return deferral.run_block(forward, args, kwargs) if deferral else forward(*args, **kwargs)


@contextmanager
def wrapping_blocks(model: nn.Module, wrapper_of: Callable[[nn.Module], Callable[..., Any]]) -> Iterator[None]:
    own = {block: vars(block).get("forward") for _, block in blocks_of(model)}
    for block in own:
        block.forward = wrapper_of(block)
    try:
        yield
    finally:
        for block, forward in own.items():
            del block.forward
            if forward is not None:
                block.forward = forward


def chunkable(backend: Callable[..., Any]) -> Callable[..., Any]:
    """An attention backend that a chunked call can give a few queries at a time, and a prediction fake tensors.

    It takes keywords, and tensors that are laid out as batch, tokens, heads, width.
    """

    @wraps(backend)
    def attend(**arguments: Any) -> Any:
        if is_simulating():
            return _simulated_attention(**arguments)
        deferral = current.get()
        return deferral.attend(backend, arguments) if deferral else backend(**arguments)

    return attend


def _simulated_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False, **_: Any) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal).transpose(1, 2)
