"""Casts weights on their way into a spill file."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby

import torch

from offload_disk.store.extent import Extent, bytes_of, is_dense, span
from offload_disk.store.reader import Piece, Reader


def converted_layout(extent: Extent, dtypes: Sequence[torch.dtype]) -> Extent:
    """`extent` with the dtype, strides and alignment offset that the casts will give it."""
    dtype, strides = (extent.dtype, *dtypes)[-1], extent.strides
    if not is_dense(extent.shape, strides) and any(step != extent.dtype for step in dtypes):
        strides = torch.empty_like(torch.empty_strided(extent.shape, strides, device="meta")).stride()
    length = span(extent.shape, strides, dtype)
    return replace(extent, length=length, dtype=dtype, strides=strides, alignment_offset=0, encoding=None)


def converted_pieces(
    extents: Sequence[Extent], dtypes: Sequence[torch.dtype], device: torch.device, reader: Reader
) -> Generator[Piece, None, None]:
    """A cast works element by element, so a dense weight of any size takes only a piece's worth of memory."""

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(device)
        for dtype in dtypes:
            tensor = tensor.to(dtype)
        return tensor

    with closing(reader.pieces(extents)) as pieces:
        for number, own_pieces in groupby(pieces, key=lambda piece: piece.number):
            extent = extents[number]
            if is_dense(extent.shape, extent.strides):
                for _, start, data in own_pieces:
                    if data.storage_offset() % extent.dtype.itemsize or data.data_ptr() % extent.dtype.itemsize:
                        data = data.clone()
                    result = cast(data.view(extent.dtype))
                    yield Piece(number, start // extent.dtype.itemsize * result.element_size(), bytes_of(result))
            else:
                whole = torch.empty(extent.nbytes, dtype=torch.uint8, device=device)
                for _, start, data in own_pieces:
                    whole[start : start + len(data)] = data
                yield Piece(number, 0, bytes_of(cast(extent.view(whole))))
