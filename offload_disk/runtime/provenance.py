"""Remembers where in the checkpoint a persisted weight came from.

A new plan, as after loading an adapter, may stream that weight after all. If it is unchanged, that writes nothing.
"""

from contextlib import suppress
from typing import Any

import torch
import xxhash

from offload_disk.errors import OffloadError
from offload_disk.runtime.survey import Part
from offload_disk.runtime.value import Value
from offload_disk.store import SourceFile, bytes_of, phase_of


class Provenance:
    def __init__(self) -> None:
        # By place in the module, as wrapping a layer changes its name.
        self._known: dict[tuple[int, str], tuple[Value, Any]] = {}

    def note(self, part: Part, plain: torch.Tensor) -> None:
        """`plain` is about to take the place of the part, and has its value."""
        if part.cell is not None and not (value := part.cell.value).casts:
            source = value.extent.source
            if isinstance(source, SourceFile) and not source.spilled:
                self._known[id(part.holder), part.key] = value, _fingerprint(plain)

    def value_of(self, part: Part) -> Value | None:
        """The checkpoint's value, if the part's plain tensor still equals it."""
        value, fingerprint = self._known.get((id(part.holder), part.key), (None, None))
        if value is not None and fingerprint == _fingerprint(part.tensor):
            with suppress(OffloadError):
                assert isinstance(value.extent.source, SourceFile)
                value.extent.source.check()
                return value
        return None


def _fingerprint(tensor: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        digest = xxhash.xxh3_128_digest(bytes_of(tensor).cpu().numpy().data)
        return digest, tensor.dtype, tensor.shape, tensor.stride(), phase_of(tensor)
