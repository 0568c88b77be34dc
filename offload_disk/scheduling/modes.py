"""What decides a call's bits besides its arguments and its model: torch's modes, and the global random generators."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from offload_disk.runtime.transfer.streams import StreamDevice
from offload_disk.torch_private import any_mode, attention_priorities


@dataclass(frozen=True)
class Modes:
    """One thread's modes, and those of the process."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # for each type of device where it is on
    autocast_cache: bool
    stream: Any
    intercepted: bool  # by a function or dispatch mode, which `applied` cannot carry
    threads: int
    process: Hashable

    @staticmethod
    def now(device: torch.device, streams: StreamDevice | None) -> "Modes":
        return Modes(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            autocasts(device),
            torch.is_autocast_cache_enabled(),
            streams and streams.compute_stream(),
            any_mode(),
            torch.get_num_threads(),
            _kernel_flags(),
        )

    @property
    def for_kernels(self) -> Hashable:
        """Those that can change the bits of one operator."""
        return self.autocast, self.threads, self.process

    @contextmanager
    def applied(self, streams: StreamDevice | None) -> Iterator[None]:
        """On another thread."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)  # OpenMP counts them for each thread
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # autograd's threads lack the lock
            torch.set_autocast_cache_enabled(self.autocast_cache)
            for kind, dtype in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            if streams is not None:
                stack.enter_context(streams.module.stream(self.stream))
            yield


def autocasts(device: torch.device) -> tuple[tuple[str, torch.dtype], ...]:
    kinds = filter(torch.amp.is_autocast_available, dict.fromkeys(("cpu", device.type)))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def _kernel_flags() -> Hashable:
    """All that chooses a kernel or its precision in the whole process."""
    backends: Any = torch.backends
    cuda, cudnn, mkldnn, matmul = backends.cuda, backends.cudnn, backends.mkldnn, backends.cuda.matmul
    return (
        (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        (mkldnn.enabled, mkldnn.deterministic, mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        (matmul.fp32_precision, matmul.allow_fp16_accumulation),
        (matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed(), attention_priorities()),
        backends.mha.get_fastpath_enabled(),
    )


class RandomState:
    """Of the CPU's global generator and the onload device's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._states = [torch.get_rng_state()]
        if device.type != "cpu":
            self._states.append(torch.get_device_module(device).get_rng_state(device))
        self._bytes = [state.numpy().tobytes() for state in self._states]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and self._bytes == other._bytes

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)
