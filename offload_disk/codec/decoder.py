"""Chooses a device's decoder, and prepares the decoding of many tensors as one call."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from offload_disk.codec import reference
from offload_disk.codec.compiler_errors import compiler_errors_in_one_line
from offload_disk.codec.format import DTYPES, SEGMENT_ALIGNMENT, Encoding, Segment
from offload_disk.codec.probe import NUMEL, probe_segment, probe_values
from offload_disk.errors import ArgumentError, OffloadError

_WITH_KERNEL = ("cuda", "xpu")

_Run = Callable[[torch.Tensor, torch.Tensor, int, int], None]
"""Decodes from a source into a destination the prepared segments from one index up to another."""
_Prepare = Callable[[Sequence[Segment]], _Run]


class Target(NamedTuple):
    """Where one tensor's encoded bytes lie in a source buffer, and where its values go in a destination buffer."""

    encoding: Encoding
    source: int  # in bytes, a multiple of 16
    destination: int  # in bytes, a multiple of the item size
    dtype: torch.dtype | None = None  # bf16 or fp32, if not the encoding's: both hold its values exactly


class Decoding:
    """Tensors to decode from one buffer into another. It holds neither, never changes, and threads may share it."""

    def __init__(self, device: torch.device, prepare: _Prepare, targets: Iterable[Target]) -> None:
        segments = [segment for target in targets for segment in _segments(target)]
        segments.sort(key=lambda segment: segment.source + segment.nbytes)
        written = sorted((s.destination, s.destination + s.numel * s.itemsize) for s in segments)
        if any(end > start for (_, end), (start, _) in pairwise(written)):
            raise ArgumentError("Two tensors would be decoded into the same bytes.")
        self._device = device
        self._ends = [segment.source + segment.nbytes for segment in segments]
        self._starts = [segment.source for segment in segments]
        self._written_starts = [segment.destination for segment in segments]
        self._written_ends = [s.destination + s.numel * s.itemsize for s in segments]
        self._itemsize = max((segment.itemsize for segment in segments), default=1)
        self._run = prepare(segments)
        self.source_bytes = self._ends[-1] if segments else 0
        self.destination_bytes = written[-1][1] if segments else 0

    def run(self, source: torch.Tensor, destination: torch.Tensor, start: int = 0, stop: int | None = None) -> None:
        """Decode. Both buffers are flat bytes on the decoder's device; on a GPU the work joins the current stream.

        While the source arrives, pass as `stop` how many of its first bytes are there, and as `start` the last call's
        `stop`. That decodes the segments which have become complete, and reads nothing from `stop` on. The buffers
        may overlap, as long as no call writes what it reads.
        """
        first = bisect_right(self._ends, start)
        last = len(self._ends) if stop is None else bisect_right(self._ends, stop)
        if first >= last:
            return
        read = self._address(source, self.source_bytes, 1 if source.is_cpu else SEGMENT_ALIGNMENT)
        written = self._address(destination, self.destination_bytes, self._itemsize)
        low = max(read + min(self._starts[first:last]), written + min(self._written_starts[first:last]))
        if low < min(read + self._ends[last - 1], written + max(self._written_ends[first:last])):
            raise ArgumentError("Decoding would write over the encoded bytes.")
        self._run(source, destination, first, last)

    def _address(self, buffer: torch.Tensor, nbytes: int, alignment: int) -> int:
        address = buffer.data_ptr()
        is_flat = buffer.dtype is torch.uint8 and buffer.stride() == (1,)
        if not is_flat or buffer.device != self._device or buffer.numel() < nbytes or address % alignment:
            raise ArgumentError(
                f"Decoding needs {nbytes} flat bytes on {self._device} at a multiple of {alignment}, not "
                f"{tuple(buffer.shape)} of {buffer.dtype} on {buffer.device} at {address:#x}."
            )
        return address


def _segments(target: Target) -> Iterator[Segment]:
    encoding, source, destination, dtype = target
    dtype = dtype or encoding.dtype
    if dtype not in DTYPES:
        raise ArgumentError(f"Compressed values decode to bf16 or fp32, not to {dtype}.")
    if min(source, destination) < 0 or source % SEGMENT_ALIGNMENT or destination % dtype.itemsize:
        raise ArgumentError(
            f"Cannot decode from offset {source} to offset {destination}: they must be multiples of "
            f"{SEGMENT_ALIGNMENT} and {dtype.itemsize}, and not negative."
        )
    for nbytes, numel in zip(encoding.segments, encoding.segment_numels(), strict=True):
        yield Segment(source, nbytes, destination, numel, dtype.itemsize)
        source, destination = source + nbytes, destination + numel * dtype.itemsize


class Decoder:
    """The fastest decoder that gives the right bits on `device`. Keep it: making one runs the check, and waits for it.

    `note(cause, message)` is called at most once, here, if that is not the fastest that such a device can have.
    """

    def __init__(self, device: torch.device | str, note: Callable[[str, str], None]) -> None:
        self.device = torch.empty(0, device=device).device  # with its index
        problems = []
        try:
            candidates = fast_decoders(self.device)
        except Exception as error:  # importing Triton runs much code
            candidates, problems = {}, [str(error)]
        for name, prepare in {**candidates, "torch": _prepare_reference}.items():
            try:
                with compiler_errors_in_one_line() if name == "triton" else nullcontext():
                    _check(self.device, prepare)
            except Exception as error:  # a kernel can fail to compile, load or launch
                problems.append(f"{name}: {error}")
                continue
            self.name, self._prepare = name, prepare
            break
        else:
            raise OffloadError(f"Cannot decode compressed weights on {self.device} ({'; '.join(problems)}).")
        if problems:
            advice = (
                " The results are the same, but it is likely faster without compression."
                if self.name == "torch"
                else ""
            )
            note(
                f"decoder {self.device}",
                f"Cannot use the fastest decoder on {self.device} ({'; '.join(problems)}), so compressed weights are "
                f"decoded by the slower {self.name} one.{advice}",
            )

    def prepare(self, targets: Iterable[Target]) -> Decoding:
        """On a GPU this copies a small table to it, and waits for the copy."""
        return Decoding(self.device, self._prepare, targets)

    def decode(self, encoding: Encoding, data: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """One tensor's values, flat, in new memory."""
        values = torch.empty(encoding.numel, dtype=dtype or encoding.dtype, device=self.device)
        self.prepare([Target(encoding, 0, 0, dtype)]).run(data, values.view(torch.uint8))
        return values


def fast_decoders(device: torch.device) -> dict[str, _Prepare]:
    """By name, fastest first. Raises if there is none."""
    if device.type == "cpu":
        from offload_disk.codec import native

        return {name: partial(native.prepare, name) for name in native.instruction_sets()}
    if device.type in _WITH_KERNEL:
        from offload_disk.codec import kernel

        return {"triton": partial(kernel.prepare, device)}
    raise OffloadError(f"there is no kernel for {device.type}")


def has_fast_decoder(device: torch.device) -> bool:
    """Whether one works on `device` or, if the device is not in this machine, whether one is installed."""
    try:
        present = torch.accelerator.current_accelerator(check_available=True)
        if device.type in _WITH_KERNEL and present is not None and present.type == device.type:
            # Triton does not compile for every card, nor on a machine without a C compiler.
            return Decoder(device, lambda cause, message: None).name != "torch"
        return bool(fast_decoders(device if device.type in _WITH_KERNEL else torch.device("cpu")))
    except Exception:
        return False


def _prepare_reference(segments: Sequence[Segment]) -> _Run:
    return partial(reference.decode, segments)


def _check(device: torch.device, prepare: _Prepare) -> None:
    """Decodes the reference's bytes to both dtypes, aligned and not, in two calls. The gaps are compared too."""
    segment, stride = probe_segment(), 16 * NUMEL
    encoding = Encoding(torch.bfloat16, NUMEL, (len(segment),))
    places = [(dtype, shift) for dtype in DTYPES for shift in (0, dtype.itemsize)]
    targets = [
        Target(encoding, index * len(segment), index * stride + shift, dtype)
        for index, (dtype, shift) in enumerate(places)
    ]
    expected = segment.new_full((len(places) * stride,), 0xA5)
    decoded = expected.to(device, copy=True)
    for (dtype, _), target in zip(places, targets, strict=True):
        expected[target.destination :][: NUMEL * dtype.itemsize] = probe_values(dtype.itemsize)
    decoding, source = Decoding(device, prepare, targets), segment.repeat(len(places)).to(device)
    decoding.run(source, decoded, stop=len(segment))
    decoding.run(source, decoded, start=len(segment))
    if not torch.equal(decoded.cpu(), expected):
        raise OffloadError("its bits differ from the reference's")
