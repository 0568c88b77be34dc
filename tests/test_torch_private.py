"""One test for each private or undocumented part of torch that the package relies on, so that an upgrade fails here."""

import gc
import io
import sys

import pytest
import torch
from torch import nn
from torch._C import DisableTorchFunctionSubclass, DispatchKey
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from offload_disk import torch_private
from offload_disk.torch_private import (
    STORAGE_SHARERS,
    STORAGE_WRITERS,
    attention_priorities,
    global_forward_hooks,
)

aten = torch.ops.aten


class Shell(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def make(cls, shape=(2, 3), strides=(1, 2), dtype=torch.float32):
        shell = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, 0, dtype=dtype, device="meta", dispatch_device=True
        )
        shell.seen = []
        return shell

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.prim.device.default:
            return torch.device("cuda", 3)
        next(arg for arg in args if isinstance(arg, Shell)).seen.append(op)
        raise LookupError(op)


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_reads_a_storage_through_the_known_methods(monkeypatch, zipped):
    owner, name = STORAGE_WRITERS[0 if zipped else 1]
    seen, tensor = [], torch.ones(3)
    monkeypatch.setattr(owner, name, lambda *arguments: seen.extend(arguments))
    torch.save(tensor, io.BytesIO(), _use_new_zipfile_serialization=zipped)
    assert any(argument is tensor.untyped_storage() for argument in seen)
    assert all(hasattr(*sharer) for sharer in STORAGE_SHARERS)


def test_a_wrapper_subclass_has_a_layout_and_answers_for_its_device():
    shell = Shell.make()
    assert (shell.shape, shell.stride(), shell.device, shell.is_cuda) == ((2, 3), (1, 2), torch.device("cuda:3"), True)


def test_assigning_data_asks_the_dispatcher_before_it_copies_the_shell():
    shell = Shell.make()
    assert torch._C._dispatch_keys(shell).has(DispatchKey.AutogradMeta)
    with pytest.raises(LookupError, match="_has_compatible_shallow_copy_type"), torch.inference_mode():
        torch.zeros(2).data = shell


def test_module_conversions_ask_whether_data_can_be_assigned():
    class Asked(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            asked.append(func)
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})

    asked, layer = [], nn.Linear(2, 2)
    layer.weight = Asked(torch.zeros(2, 2))
    layer.half()
    assert torch._has_compatible_shallow_copy_type in asked


def test_the_base_setter_of_data_changes_the_layout_and_not_the_version():
    tensor = torch.zeros(2)
    torch._C.TensorBase.data.__set__(tensor, torch.zeros(3, dtype=torch.half))
    assert (tensor.shape, tensor.dtype, tensor._version) == ((3,), torch.half, 0)


def test_make_subclass_shares_memory_and_version():
    base = torch.zeros(2)
    torch.Tensor._make_subclass(nn.Parameter, base, False).detach().add_(1)
    assert base._version == 1 and base.sum() == 2


def test_is_param_makes_any_tensor_a_parameter():
    shell = Shell.make()
    shell._is_param = True
    assert isinstance(shell, nn.Parameter)


def test_composite_views_arrive_whole_under_inference_mode_and_can_be_decomposed():
    shell = Shell.make()
    with torch.inference_mode():
        with pytest.raises(LookupError):
            shell.flatten()
        assert shell.seen == [op := aten.flatten.using_ints] and op.is_view
        assert torch._C._dispatch_has_kernel(op.name())
        assert torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
        assert op._op_dk(DispatchKey.CompositeImplicitAutograd, torch.zeros(2, 3)).shape == (6,)


def test_schemas_say_what_is_written_and_what_is_viewed():
    written = [a.name for a in aten.add.out._schema.arguments if a.alias_info and a.alias_info.is_write]
    assert written == ["out"] and aten.add_.Tensor._schema.is_mutable
    assert aten.t.default._schema.returns[0].alias_info and not aten.mm.default._schema.returns[0].alias_info
    assert isinstance(aten.mm, torch._ops.OpOverloadPacket) and torch.Tag.inplace_view in aten.resize_.default.tags


def test_is_alias_of_sees_shared_storage():
    base = torch.zeros(4)
    assert torch._C._is_alias_of(base[3:], base) and not torch._C._is_alias_of(base.clone(), base)


def test_use_count_includes_views():
    base = torch.zeros(4)
    assert base._use_count() == 1
    view = base[1:]
    assert view._base is base and base._use_count() > 1


def test_torch_adds_one_reference_to_a_tensor_that_it_holds_itself():
    base = torch.zeros(4)
    alone = sys.getrefcount(base)
    views = base[1:], base[2:]
    assert sys.getrefcount(base) == alone + 1 and views


def test_swapping_implementations_leaves_a_view_with_the_old_one():
    old, new = torch.zeros(2), torch.ones(3)
    view = old[1:]
    torch._C._swap_tensor_impl(old, new)
    assert old.tolist() == [1, 1, 1] and view._base is new


def test_gradient_hooks_can_be_given_to_another_tensor():
    old, new, seen = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True), []
    old.register_hook(lambda gradient: seen.append("before"))
    old.register_post_accumulate_grad_hook(lambda tensor: seen.append("after"))
    new._backward_hooks, new._post_accumulate_grad_hooks = old._backward_hooks, old._post_accumulate_grad_hooks
    new.sum().backward()
    assert seen == ["before", "after"]


def test_a_storage_keeps_its_attributes_and_a_slice_of_it_is_not_resizable():
    tensor = torch.empty(0, dtype=torch.uint8).set_(torch.zeros(4).untyped_storage()[4:8])
    tensor.untyped_storage()._mark = True
    gc.collect()
    assert tensor.detach().untyped_storage()._mark and not tensor.untyped_storage().resizable()


def test_pytrees_reach_into_arguments():
    arguments = ([torch.zeros(1)], {"out": torch.ones(1)}, 2)
    assert tree_leaves(tree_map_only(torch.Tensor, int, arguments)) == [0, 1, 2]
    assert tree_flatten(arguments)[1].unflatten([0, 1, 2]) == ([0], {"out": 1}, 2)


def test_a_module_keeps_its_tensors_in_dicts_and_converts_through_apply():
    module = nn.Linear(1, 1)
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert (list(module._parameters), list(module._buffers), module._modules) == (["weight", "bias"], ["scratch"], {})
    assert module._non_persistent_buffers_set == {"scratch"}
    module._apply = lambda fn: "converted"
    assert module.half() == module.to("cpu") == "converted"


def test_hooks_for_all_modules_are_found():
    assert not any(global_forward_hooks())
    for register in (
        nn.modules.module.register_module_forward_pre_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(print):
            assert any(global_forward_hooks())


def test_the_order_of_the_attention_kernels_is_read():
    with nn.attention.sdpa_kernel([nn.attention.SDPBackend.MATH], set_priority=True):
        assert attention_priorities()[0] == int(nn.attention.SDPBackend.MATH)


def test_the_stacks_of_modes_can_be_read_and_popped():
    mode = torch.overrides.BaseTorchFunctionMode()
    assert not torch_private.any_mode()
    mode.__enter__()
    try:
        assert torch_private.any_mode()
    finally:
        torch_private.pop_function_mode(mode)
    assert not torch_private.any_mode()
    with FlopCounterMode(display=False):
        assert torch_private.any_mode()


def test_the_hooks_for_saved_tensors_can_be_read():
    assert torch_private.saved_tensors_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(print, repr):
        assert torch_private.saved_tensors_hooks() == (print, repr)


def test_a_backward_pass_is_recognized_and_can_be_followed_by_a_callback():
    seen, leaf = [], torch.ones(1, requires_grad=True)

    def hook(gradient):
        seen.append(torch_private.in_backward())
        torch_private.after_backward(lambda: seen.append("after"))

    leaf.register_hook(hook)
    leaf.sum().backward()
    assert seen == [True, "after"] and not torch_private.in_backward()


def test_an_undispatched_detach_shares_the_version_and_no_handler_can_run_while_dispatch_is_off():
    class Sevens(torch.Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7)

    tensor, seen = torch_private.make_wrapper_subclass(Sevens, (3,)), []
    sys.setprofile(lambda *_: seen.append(int(tensor.sum())))
    try:
        detached = torch_private.detach_undispatched(tensor)
    finally:
        sys.setprofile(None)
    torch.autograd.graph.increment_version(tensor)
    assert type(detached) is torch.Tensor and detached.shape == (3,) and detached._version == tensor._version == 1
    assert set(seen) == {7}
