"""The codec's speed on one core, from RAM to RAM, on normally distributed bf16 weights."""

from collections.abc import Callable

import torch

from offload_disk.bench.machine import seconds_of
from offload_disk.bench.report import Report, Samples
from offload_disk.codec import Decoder, Encoder, Target
from offload_disk.errors import Fallbacks
from offload_disk.io import host_buffer

_VALUES = 1 << 27  # well beyond a processor's cache
_SMALL_VALUES = 1 << 21


def measure_codec(report: Report, small: bool, repeats: int) -> None:
    """Both speeds are in plain bytes."""
    values = torch.empty(_SMALL_VALUES if small else _VALUES, dtype=torch.bfloat16).normal_(std=0.02)
    note = Fallbacks().note
    encoder, decoder = Encoder(note), Decoder("cpu", note)
    encoded = encoder.encode(values)
    assert encoded is not None
    encoding, data = encoded
    decoding, slot = decoder.prepare([Target(encoding, 0, 0)]), host_buffer(values.nbytes, lock=False).data.zero_()

    def speeds(work: Callable[[], object]) -> Samples:
        return Samples([values.nbytes / seconds_of(work) for _ in range(repeats)])

    encodes = speeds(lambda: sum(map(len, encoder.segments([values], values.dtype))))
    decodes = speeds(lambda: decoding.run(data, slot))
    report.tables["codec"] = [
        {"work": f"encoding ({encoder.name})", "speed": encodes},
        {"work": f"decoding ({decoder.name})", "speed": decodes},
    ]
    report.at_least("decoding on one core", decodes.median, 8e9, "speed")
