"""The one test of whether two inputs, or two states of a model, are the same.

A fingerprint has a `layout`, which the host knows at once, and a 128-bit `digest` of its tensors' bytes. On a device
the digest is computed there, and the host waits only when it asks for it. `read_all` gets many with one wait.
"""

import ctypes
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import xxhash

from offload_disk.runtime.transfer.streams import stream_module
from offload_disk.scheduling.values import SCALARS, flatten, is_plain_tensor
from offload_disk.store import alignment_offset_of, bytes_of
from offload_disk.store.copies import is_dense

_ROW_WORDS = 8192
_ROW_DTYPES = torch.bfloat16, torch.float16, torch.float32
_BATCH_BYTES = 4 << 20  # hashed at once on a device, which takes five times as much for a moment


class Fingerprint:
    """Equal for items that no code can tell apart: a kernel may choose its path by strides and by alignment."""

    def __init__(self, item: Any, context: Hashable = None) -> None:
        """`item` holds tensors and scalars, in any nest of dicts, lists and tuples. `context` must be equal too."""
        is_flat = type(item) is list and all(type(each) is torch.Tensor for each in item)
        leaves, structure = (item, list) if is_flat else flatten(item)
        tensors = list(filter(is_plain_tensor, leaves))
        self._shapes = tuple(map(_shape_of, leaves))
        self.layout = context, structure, self._shapes, tuple(map(_placement_of, tensors))
        self._hash = xxhash.xxh3_128()
        self._row: torch.Tensor | None = None
        self._unread: list[torch.Tensor] = []
        with _unique_if_out_of_memory([self]):
            self._begin(tensors)

    def _begin(self, tensors: list[torch.Tensor]) -> None:
        # A step has a hundred of these, and `read_all` hashes them with the same few kernels.
        if len(tensors) == 1 and _is_row(tensors[0]):
            self._row = (tensors[0].detach() if tensors[0].requires_grad else tensors[0]).clone()
            return
        pieces = [bytes_of(tensor if is_dense(tensor) else tensor.contiguous()) for tensor in tensors]
        for piece in filter(is_on_host, pieces):
            # `numpy` would leave the user's tensor unable to be resized.
            self._hash.update(memoryview((ctypes.c_char * len(piece)).from_address(piece.data_ptr())))
        self._unread = list(map(_device_sums, _batches(piece for piece in pieces if not is_on_host(piece))))

    @property
    def digest(self) -> int:
        read_all([self])
        return self._hash.intdigest()

    @property
    def values(self) -> Hashable:
        """Equal for the same values, wherever they lie. It is good for a guess."""
        return self._shapes, self.digest

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint) or self.layout != other.layout:
            return False
        read_all([self, other])
        return self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def read_all(fingerprints: Iterable[Fingerprint]) -> None:
    """Bring their digests to the host, with one wait for the device."""
    unread = list({id(each): each for each in fingerprints if each._unread or each._row is not None}.values())
    if unread:
        with _unique_if_out_of_memory(unread):
            _read(unread)


def _read(unread: Sequence[Fingerprint]) -> None:
    alike = defaultdict[Hashable, list[Any]](list)
    for each in unread:
        if each._row is not None:
            alike[each._row.shape, each._row.dtype, each._row.device].append(each)
    for group in alike.values():
        words = bytes_of(torch.stack([each._row for each in group]).contiguous()).view(torch.int32)
        for each, sums in zip(group, _row_sums(words.view(len(group), 1, -1)), strict=True):
            each._unread, each._row = [sums], None
    device = unread[0]._unread[0].device
    rows = iter(torch.stack([sums.to(device) for each in unread for sums in each._unread]).tolist())
    for each in unread:
        each._hash.update(repr([next(rows) for _ in each._unread]).encode())
        each._unread = []


@contextmanager
def _unique_if_out_of_memory(fingerprints: Sequence[Fingerprint]) -> Iterator[None]:
    """They then equal no other, which costs a saving. The model's call makes room, or says why it cannot."""
    try:
        yield
    except torch.OutOfMemoryError:
        for each in fingerprints:
            each._hash.update(os.urandom(16))
            each._row, each._unread = None, []


def is_on_host(tensor: torch.Tensor) -> bool:
    """Whether the host can read it without waiting for a device."""
    return tensor.is_cpu and stream_module(tensor.device) is None


def _is_row(tensor: torch.Tensor) -> bool:
    fits = 0 < tensor.nbytes <= 4 * _ROW_WORDS and not tensor.nbytes % 4
    return fits and tensor.dtype in _ROW_DTYPES and tensor.is_contiguous() and not is_on_host(tensor)


def _shape_of(leaf: Any) -> tuple[Any, Any]:
    if is_plain_tensor(leaf):
        return leaf.dtype, leaf.shape
    return type(leaf), repr(leaf) if isinstance(leaf, SCALARS) else None  # 0.0 is not -0.0


def _placement_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.stride(), alignment_offset_of(tensor) if tensor.numel() else 0, tensor.requires_grad


def _batches(pieces: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Adapters have thousands of small tensors, which must not cost several kernels each."""
    batch, nbytes = list[torch.Tensor](), 0
    for part in (part for piece in pieces if len(piece) for part in piece.split(_BATCH_BYTES)):
        if batch and (nbytes + len(part) > _BATCH_BYTES or part.device != batch[0].device):
            yield batch
            batch, nbytes = [], 0
        batch.append(part)
        nbytes += len(part)
    if batch:
        yield batch


def _device_sums(pieces: Sequence[torch.Tensor]) -> torch.Tensor:
    """A multilinear hash: two sums modulo 2**64 of each 32-bit word times a random odd factor of its own.

    Two different inputs collide with a chance of 2**-64 at most. Long ones are hashed in rows, then their sums.
    """
    nbytes = sum(map(len, pieces))
    width = min(-(-nbytes // 4), _ROW_WORDS)
    zeros = _constants(pieces[0].device)[1][: -nbytes % (4 * width)]
    sums = _row_sums(torch.cat([*pieces, zeros]).view(torch.int32).view(-1, 1, width))
    return sums[0] if len(sums) == 1 else _device_sums([sums.view(torch.uint8).flatten()])


def _row_sums(rows: torch.Tensor) -> torch.Tensor:
    return (rows * _constants(rows.device)[0][:, : rows.shape[-1]]).sum(-1)


@cache
def _constants(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    factors = torch.randint(-(2**63), 2**63 - 1, (2, _ROW_WORDS), generator=torch.Generator().manual_seed(0)) | 1
    return factors.to(device), torch.zeros(4 * _ROW_WORDS, dtype=torch.uint8, device=device)
