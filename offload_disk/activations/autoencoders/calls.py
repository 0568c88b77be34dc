"""One call of an autoencoder in strips."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from offload_disk.activations.autoencoders.attention import ChunkedQueries
from offload_disk.activations.autoencoders.deferral import Deferral, whole
from offload_disk.activations.autoencoders.graph import Shares
from offload_disk.activations.shared_context import uncompiled
from offload_disk.activations.trees import map_tensors


def entry_points(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's methods that `call_in_strips` is for."""
    if not any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules()):
        return ()
    return tuple(name for name in ("encode", "decode") if callable(getattr(type(module), name, None)))


def call_in_strips(
    method: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    size: int,
    on_chunked: Callable[[], None] = lambda: None,
) -> Any:
    """Call `method` so that its activations take about `size` bytes of their device. The rest waits in RAM.

    `on_chunked` is called for each convolution or attention that is computed in parts. No gradients may be recorded.
    """
    shares = Shares.of(size)
    with uncompiled, Deferral(shares, on_chunked), ChunkedQueries(shares.scores, on_chunked):
        return _with_plain_tensors(method(*args, **kwargs))


def _with_plain_tensors(result: Any) -> Any:
    result = map_tensors(whole, result)
    # An encoder returns its tensors as the attributes of a distribution.
    for part in result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else (result,):
        if hasattr(part, "__dict__"):
            part.__dict__.update(map_tensors(whole, vars(part)))
    return result
