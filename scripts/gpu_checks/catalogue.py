"""The checks, the most valuable first. Their limits add up to more than a run has: a slow machine loses the last."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    function: str  # as "module:name", so that only the process that runs it imports it
    seconds: float
    alone: bool = False  # in a process of its own


_HERE = "scripts.gpu_checks."
CHECKS = (
    Check("machine", _HERE + "commands:machine", 90),  # it pays for the imports, and is always run
    Check("same-bits", _HERE + "bits:tiers", 90),
    Check("limits", _HERE + "speed:limits", 90),
    Check("disk", _HERE + "speed:from_disk", 75),
    Check("ram", _HERE + "speed:from_ram", 45),
    Check("budgets", _HERE + "speed:within_budgets", 60),
    Check("diffusers-ram", _HERE + "speed:diffusers_from_ram", 45),
    Check("diffusers-disk", _HERE + "speed:diffusers_from_disk", 90),
    Check("pipeline", _HERE + "pipeline:on_a_small_card", 150, alone=True),  # it limits its process's memory
    Check("decoders", _HERE + "chunks:decoders", 120),
    Check("savings", _HERE + "savings:reading_less", 75),
    Check("chunks", _HERE + "chunks:denoisers", 120),
    Check("compressed", _HERE + "savings:compressed", 90),
    Check("nf4", _HERE + "quantizers:nf4", 60),
    Check("gguf", _HERE + "quantizers:gguf", 45),
    Check("fp8", _HERE + "bits:fp8", 30),
    Check("autocast", _HERE + "bits:autocast", 30),
    Check("lora", _HERE + "bits:lora", 30),
    Check("torchao", _HERE + "quantizers:torchao", 30),
    Check("int8", _HERE + "quantizers:int8", 30),
    Check("quanto", _HERE + "quantizers:quanto", 30),
    Check("compiled", _HERE + "bits:compiled", 100),
    Check("tests", _HERE + "commands:gpu_tests", 120),
    Check("doctor", _HERE + "commands:doctor", 50),  # it starts cuFile
    Check("diffusers-leaf", _HERE + "speed:diffusers_leaf", 45),
    Check("cache-dit", _HERE + "speed:cache_dit", 60),
    Check("diffsynth", _HERE + "speed:diffsynth", 75),
    Check("gds", _HERE + "gds:steps", 100, alone=True),
    Check("gds-tests", _HERE + "gds:tests", 75, alone=True),
)
