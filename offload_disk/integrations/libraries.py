"""The scheduler's `Libraries`, for models of diffusers and transformers."""

from offload_disk.integrations.purity import (
    BOOKKEEPING,
    foreign_code,
    is_call_cache,
    is_pure_layer,
    process_state,
    stateful_argument,
)
from offload_disk.integrations.step_caches import StepCaches as step_caches
from offload_disk.integrations.timestep_layers import likely_results

__all__ = [
    "BOOKKEEPING",
    "foreign_code",
    "is_call_cache",
    "is_pure_layer",
    "likely_results",
    "process_state",
    "stateful_argument",
    "step_caches",
]
