"""Every private API of torch that the package calls. tests/test_torch_private.py pins each.

Private attributes, such as a module's `_parameters` and a tensor's `_version`, are read where they are needed and
pinned by the same tests.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import call
from typing import Any

import torch

from offload_disk.errors import OffloadError

_C: Any = torch._C
GRADIENT_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
"""A tensor's attributes for the hooks that run before and after its gradient is accumulated."""

try:
    from torch._C import DisableTorchFunction as DisableTorchFunction
    from torch._C import DisableTorchFunctionSubclass as DisableTorchFunctionSubclass
    from torch._C._dynamo.eval_frame import get_eval_frame_callback
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.serialization import _open_file_like, _open_zipfile_writer
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
    from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only

    DisableTorchDispatch = _C._DisableTorchDispatch
    without_dispatch_modes, dispatch_mode_stack = _disable_current_modes, _get_current_dispatch_mode_stack
    refuse_addresses = _C._set_throw_on_mutable_data_ptr
    make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
    make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
    no_torch_function = _C._disabled_torch_function_impl
    set_data = _C.TensorBase.data.__set__  # copies the layout and the storage, and leaves the version
    may_assign_data = torch._has_compatible_shallow_copy_type  # asked before `tensor.data = other`
    MAY_ASSIGN_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
    is_alias_of = _C._is_alias_of
    has_storage = _C._has_storage
    storage_address = _C._storage_address
    storage_use_count = _C._storage_Use_Count
    tensor_use_count = _C.TensorBase._use_count
    swap_implementations = _C._swap_tensor_impl  # all but the Python objects' classes and attributes
    any_autocast = _C._is_any_autocast_enabled
    backward_task = _C._current_graph_task_id
    backward_uses_threads = _C._is_multithreading_enabled
    set_backward_uses_threads = _C._set_multithreading_enabled
    saved_tensors_hooks_allowed = _C._autograd._saved_tensors_hooks_is_enabled
    after_backward = torch.autograd.Variable._execution_engine.queue_callback
    # The classes and methods through which `torch.save`, pickle and multiprocessing read a storage.
    STORAGE_WRITERS = (_C.PyTorchFileWriter, "write_record"), (torch.UntypedStorage, "_write_file")
    STORAGE_SHARERS = (torch.UntypedStorage, "_share_fd_cpu_"), (torch.UntypedStorage, "_share_filename_cpu_")
    # The functions through which `torch.save` opens its target, in its present format and in the legacy one.
    FILE_OPENERS = tuple((torch.serialization, opener.__name__) for opener in (_open_zipfile_writer, _open_file_like))
    is_profiling = _C._autograd._profiler_enabled
    profiler_label = _C._profiler._RecordFunctionFast
    compiler_callback = get_eval_frame_callback  # true while `torch.compile` looks at the frames that start
except (AttributeError, ImportError) as error:
    raise OffloadError(
        f"torch {torch.__version__} lacks a private name that offload_disk needs ({error}). "
        "Install a version of torch that offload_disk supports."
    ) from error


def in_backward() -> bool:
    return bool(backward_task() != -1)


def any_mode() -> bool:
    """Whether a function or dispatch mode watches this thread's operators. The package's own set `is_internal`."""
    modes = (*map(_C._get_function_stack_at, range(_C._len_torch_function_stack())), *_dispatch_modes())
    return not all(getattr(mode, "is_internal", False) for mode in modes)


def _dispatch_modes() -> list[Any]:
    return list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))


def detach_undispatched(tensor: torch.Tensor) -> torch.Tensor:
    """A `torch.Tensor` that shares the tensor's version, made without asking its `__torch_dispatch__`."""
    return call_undispatched(partial(make_subclass, torch.Tensor, tensor, False))


def call_undispatched(function: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Call a function of C that no dispatch mode or subclass may see.

    No bytecode runs while dispatch is off, because a signal handler would then read garbage from offloaded tensors.
    """
    guards: list[Any] = []  # dispatch is off for as long as a guard lives
    switch_off = partial(guards.extend, map(call, [DisableTorchDispatch]))
    steps: list[Callable[[], Any]] = [switch_off, function, guards.clear]
    try:
        return list(map(call, steps))[1]
    finally:
        guards.clear()


def global_forward_hooks() -> tuple[dict[int, Any], ...]:
    """The forward hooks that are registered for all modules."""
    return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def attention_priorities() -> tuple[int, ...]:
    """The order in which `scaled_dot_product_attention` tries its kernels."""
    return tuple(_C._get_sdp_priority_order())


def pop_function_mode(mode: object) -> bool:
    """Leave the mode if it is the innermost in force, which after an interrupt it may be. Returns whether it was."""
    if (depth := _C._len_torch_function_stack()) and _C._get_function_stack_at(depth - 1) is mode:
        _C._pop_torch_function_stack()
        return True
    return False


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The functions that pack and unpack saved tensors now, if there are any."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


@cache
def is_composite(op: OpOverload) -> bool:
    name = op.name()
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run a composite operator as the operators that it is made of."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def override_kernel(op: OpOverload, kernel: Callable[..., Any], key: str) -> Callable[[], None]:
    """Give an ATen operator a kernel for one dispatch key. Returns the function that removes it."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key)
    return library._destroy
