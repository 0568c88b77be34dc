"""Ctrl-C at any moment, in our own code too."""

import contextlib
import itertools
import signal
import sys
import threading
import time

import pytest
import torch

import offload_disk
from offload_disk.interrupts import uninterrupted
from tests.support.routes import WIDTH
from tests.support.stacks import Stack

_OURS = ("offload_disk.", "tests.support.stacks")
_OTHERS = ("threading", "torch.utils")


def interrupted(action, moment):
    """Runs `action` with a real SIGINT at its `moment`-th chance. Returns whether it got that far.

    CPython runs signal handlers when a function starts and after a call into C, which is what a profiler sees.
    """
    left = moment

    def watched(frame):
        name = frame.f_globals.get("__name__", "")
        return name.startswith(_OURS) or (name in _OTHERS and watched(frame.f_back))

    def count(frame, event, argument):
        nonlocal left
        if event in ("call", "c_return") and watched(frame):
            left -= 1
            if left == -1:
                signal.raise_signal(signal.SIGINT)

    # An exception in a finalizer goes nowhere else.
    hooks = signal.signal(signal.SIGINT, signal.default_int_handler), sys.unraisablehook
    sys.unraisablehook = lambda unraisable: None
    modes = torch.is_grad_enabled()
    sys.setprofile(count)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, hooks[0])
        sys.unraisablehook = hooks[1]
    assert torch.is_grad_enabled() == modes
    return left < 0


@contextlib.contextmanager
def sigint_raises():
    """A background job inherits a SIGINT that is ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def strides(usual, fine=1):
    return pytest.mark.parametrize("stride", [usual, pytest.param(fine, marks=pytest.mark.exhaustive)])


def sweep(stride, action, after, before=lambda: None):
    for moment in itertools.count(0, stride):
        before()
        reached = interrupted(action, moment)
        try:
            after()
        except BaseException as error:
            error.add_note(f"after Ctrl-C at moment {moment}")
            raise
        if not reached:
            break
    assert moment > stride


def check_sound(case):
    case.check()
    case.check_weights()
    assert not case.offload.stats().fallbacks
    assert torch._C._is_multithreading_enabled()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    case.offload.plan  # noqa: B018


def test_ctrl_c_in_the_middle_of_a_block(make_case):
    case = make_case()
    hook = case.model.blocks[2].linear.register_forward_hook(lambda *call: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        case.run()
    signal.signal(signal.SIGINT, handler)
    hook.remove()
    check_sound(case)


@strides(23)
@pytest.mark.parametrize("start", ["steady", "released"])
@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_a_call(make_case, start, stride):
    case = make_case(blocks=3)
    before = case.offload.release if start == "released" else case.run
    sweep(stride, case.run, lambda: check_sound(case), before)


@strides(37)
@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_ctrl_c_at_any_moment_of_a_backward_pass(make_case, stride):
    case = make_case("spill", blocks=3)

    def gradient(model=case.model):
        inputs = case.inputs.clone().requires_grad_()
        return torch.autograd.grad(model(inputs).sum(), inputs)[0]

    def after():
        check_sound(case)
        assert torch.equal(gradient(), expected)

    expected = gradient(Stack(3, WIDTH))
    sweep(stride, gradient, after)


@strides(11)
@pytest.mark.parametrize("route", ["direct", "gpu"], indirect=True)
def test_ctrl_c_at_any_moment_of_a_read_outside_a_call(make_case, stride):
    case = make_case(blocks=3)
    sweep(stride, lambda: case.model.blocks[1].linear.weight.sum(), lambda: check_sound(case), case.run)


@strides(293, 19)
@pytest.mark.parametrize("source", ["checkpoint", "spill"])
@pytest.mark.parametrize("route", ["direct"], indirect=True)
@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_enabling_leaves_the_model_plain_or_offloaded(make_case, source, stride):
    cases = []

    def after():
        case = cases.pop()
        assert torch.equal(case.run(), case.expected)
        case.enable()
        check_sound(case)
        case.offload.close()

    sweep(stride, lambda: cases[0].enable(), after, lambda: cases.append(make_case(source, blocks=3, enable=False)))


def test_a_ctrl_c_that_is_held_back_keeps_no_tensor_alive():
    def signalled(tensor):
        signal.raise_signal(signal.SIGINT)

    tensor = torch.zeros(1)
    before = sys.getrefcount(tensor)
    with pytest.raises(KeyboardInterrupt), sigint_raises(), uninterrupted():
        signalled(tensor)
        after = sys.getrefcount(tensor)
    assert after == before


@strides(31)
@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_ctrl_c_at_any_moment_of_restoring_loses_no_weight(make_case, stride):
    case = make_case(blocks=3)

    def before():
        case.enable()
        case.run()

    def after():
        assert torch.equal(case.run(), case.expected)
        case.check_weights()

    sweep(stride, lambda: case.offload.close(restore=True), after, before)


@strides(307, 17)
@pytest.mark.parametrize("route", ["direct", "gpu"], indirect=True)
@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_planning_anew(make_case, stride):
    case = make_case(blocks=8, max_host_memory="400KB", io_backend="aio" if sys.platform == "linux" else "auto")

    def before():
        case.enable()
        case.run()

    def replan():
        offload_disk.enable_group_offload(case.model, "cpu", offload_type="leaf_level", **other)

    other = case.options | {"max_host_memory": None, "io_backend": "threads"}
    sweep(stride, replan, lambda: check_sound(case), before)


@strides(151, 7)
@pytest.mark.parametrize("how", ["load_state_dict", "update"])
@pytest.mark.parametrize("route", ["direct"], indirect=True)
def test_ctrl_c_at_any_moment_of_replacing_weights_leaves_the_old_or_the_new(make_case, how, stride):
    case, other = make_case("spill", blocks=3), Stack(3, WIDTH, seed=1)
    state, either = other.state_dict(), (case.expected, other(case.inputs))

    def after():
        output = case.run()
        assert any(torch.equal(output, expected) for expected in either)

    write = case.offload.update if how == "update" else case.model.load_state_dict
    sweep(stride, lambda: write(state), after, lambda: write(case.weights))


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_a_storm_of_signals_whose_handler_raises(make_case):
    """As a server's deadline does, at moments that no count of calls reaches."""
    case, main, ended = make_case(blocks=3), threading.get_ident(), threading.Event()

    class Deadline(Exception):
        pass

    def raise_in_our_code(number, frame):
        if frame.f_globals["__name__"].startswith(_OURS) and calling:
            raise Deadline

    def storm():
        while not ended.is_set():
            signal.pthread_kill(main, signal.SIGUSR1)
            time.sleep(0.0001)

    calling, struck = False, 0
    handler = signal.signal(signal.SIGUSR1, raise_in_our_code)
    hook, sys.unraisablehook = sys.unraisablehook, lambda unraisable: None
    (thread := threading.Thread(target=storm)).start()
    try:
        while struck < 30:
            try:
                calling = True
                assert torch.equal(case.run(), case.expected)
            except Deadline:
                struck += 1
            calling = False
            case.check()
    finally:
        ended.set()
        thread.join()
        signal.signal(signal.SIGUSR1, handler)
        sys.unraisablehook = hook
    case.offload.release()
    check_sound(case)
