"""Computes an autoencoder's `encode` or `decode` in strips of rows, through the model's own code and without blending.

`deferral` records the operators on large tensors, `rules` says which input rows each needs, and `sweep` computes them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from offload_disk.activations.autoencoders.attention import ChunkedQueries
from offload_disk.activations.autoencoders.deferral import Deferral, whole
from offload_disk.activations.autoencoders.graph import Shares
from offload_disk.activations.trees import map_tensors

LADDER = tuple(halves << shift for shift in range(35, 18, -1) for halves in (3, 2))
"""The sizes to choose from, largest first, so that nearly equal budgets give the same strips and the same bits."""

_lock, _stance, _calls = threading.Lock(), ExitStack(), 0


def entry_points(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's methods that `call_in_strips` is for."""
    if not any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules()):
        return ()
    return tuple(name for name in ("encode", "decode") if callable(getattr(type(module), name, None)))


@torch.compiler.disable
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
    with _uncompiled(), Deferral(shares, on_chunked), ChunkedQueries(shares.scores, on_chunked):
        return _with_plain_tensors(method(*args, **kwargs))


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code cannot take deferred tensors. The stance is the process's, so the last call to end restores it."""
    global _calls
    with _lock:
        if not _calls:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _stance.close()


def _with_plain_tensors(result: Any) -> Any:
    result = map_tensors(whole, result)
    # An encoder returns its tensors as the attributes of a distribution.
    for part in result.values() if isinstance(result, dict) else result if isinstance(result, tuple) else (result,):
        if hasattr(part, "__dict__"):
            vars(part).update(map_tensors(whole, vars(part)))
    return result
