"""Random sequences of changes, applied to a plain model and to its offloaded twin."""

import copy
import errno
import itertools
import os
import pickle
import tempfile
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from offload_disk import OffloadError, enable_group_offload
from offload_disk.io.platform.descriptors import Descriptor
from tests.support.pairs import SETUPS, WIDTH, Block, Pair, assert_same
from tests.support.readers import reading

numbers = st.integers(0, 999)
readers = st.none() | numbers
modes = st.sampled_from([torch.no_grad, torch.inference_mode])
levels = st.sampled_from(["block_level", "leaf_level"])
VIEWS = [lambda w: w, lambda w: w.data, lambda w: w[1:], lambda w: w.data.transpose(0, -1)[::2]]
WRITES = [lambda w: w.mul_(0.75), lambda w: w.add_(0.01), lambda w: w.copy_(w.flip(0)), lambda w: w.uniform_(-0.3, 0.3)]

READS = [lambda w: w.detach().clone(), lambda w: w.detach().tanh(), lambda w: w.data.view(-1)[1:].flip(0)]
COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


def pick(model, number):
    names = [name for name, _ in model.named_parameters()]
    return names[number % len(names)]


def weight(model, number):
    return model.get_parameter(pick(model, number))


def adapters(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


@contextmanager
def failing_read(number):
    """The read with this number, counted from now, fails. It takes the `threads` engine."""
    move, reads = Descriptor.move, itertools.count()

    def failing(descriptor, write, *arguments):
        if not write and next(reads) == number:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return move(descriptor, write, *arguments)

    with mock.patch.object(Descriptor, "move", failing):
        yield


class Twins(RuleBasedStateMachine):
    pair = None

    @initialize(setup=st.sampled_from(list(SETUPS)), engine=st.sampled_from(["threads", "auto"]))
    def build(self, setup, engine):
        self.folder = tempfile.TemporaryDirectory()
        self.pair = Pair(Path(self.folder.name), SETUPS[setup], io_backend=engine)
        self.copies = []  # of the plain model and of the offloaded one
        self.optimizers = {}
        self.gradients = {self.pair.plain: [], self.pair.model: []}

    def read_meanwhile(self, number):
        """Another thread reads one weight, which the block must leave as it is."""
        if number is None:
            return nullcontext()
        name, read = pick(self.pair.plain, number), READS[number % len(READS)]
        expected = read(self.pair.plain.get_parameter(name))

        def check():
            assert_same(read(self.pair.model.get_parameter(name)), expected)
            time.sleep(0.0005)
            return True

        return reading(check)

    def teardown(self):
        if self.pair is not None:
            with self.folder:
                self.pair.agree(lambda model: (model(), model.state_dict()))
                assert all(path.read_bytes() == content for path, content in self.pair.checkpoints.items())
                self.pair.offload.close(restore=True)
                self.pair.agree(lambda model: (model(), model.state_dict()))
                for expected, twin in self.copies:
                    assert_same((twin(), twin.state_dict()), (expected(), expected.state_dict()))
                self.step()

    @rule(mode=modes | st.just(torch.enable_grad), autocast=st.booleans(), reader=readers)
    def call(self, mode, autocast, reader):
        autocast = autocast and self.pair.plain.shift.dtype == torch.float32
        with self.read_meanwhile(reader), torch.autocast("cpu", enabled=autocast):
            self.pair.agree(self.pair.run, mode)

    @rule(number=numbers, view=st.sampled_from(VIEWS), write=st.sampled_from(WRITES), mode=modes)
    def write_in_place(self, number, view, write, mode):
        self.pair.both(lambda model: write(view(weight(model, number))), mode)

    @rule(number=numbers)
    def write_through_the_state_dict(self, number):
        self.pair.both(lambda model: model.state_dict()[pick(model, number)].mul_(1.25))

    @rule(number=numbers)
    def assign_data(self, number):
        self.pair.both(lambda model: setattr(weight(model, number), "data", weight(model, number).data * 0.9))

    @rule(number=numbers)
    def replace_a_parameter(self, number):
        def replace(model):
            path, _, key = pick(model, number).rpartition(".")
            setattr(model.get_submodule(path), key, nn.Parameter(weight(model, number) + 0.01))

        self.pair.both(replace)

    @rule(chosen=st.lists(numbers, min_size=1, max_size=4))
    def get_and_update(self, chosen):
        plain, offload = self.pair.plain, self.pair.offload
        new = {pick(plain, number): offload.get(pick(plain, number)).neg() for number in chosen}
        offload.update(new)
        for name in new:
            plain.get_parameter(name).data.neg_()

    @rule(assign=st.booleans())
    def load_state_dict(self, assign):
        state = {name: tensor * 0.9 for name, tensor in self.pair.plain.state_dict().items()}
        self.pair.both(lambda model: model.load_state_dict(copy.deepcopy(state), assign=assign))

    @rule(dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    def cast(self, dtype):
        self.pair.both(lambda model: model.to(dtype))

    @rule(number=numbers, kind=st.sampled_from(["new", "copy", "again"]))
    def add_a_block(self, number, kind):
        def add(model):
            old = model.blocks[number % len(model.blocks)]
            make = {"new": lambda: Block(WIDTH).to(model.shift.dtype), "copy": lambda: copy.deepcopy(old)}
            model.blocks.insert(number % 2, make.get(kind, lambda: old)())

        self.pair.both(add)

    @precondition(lambda self: len(self.pair.plain.blocks) > 2)
    @rule(number=numbers)
    def remove_a_block(self, number):
        self.pair.both(lambda model: model.blocks.pop(number % len(model.blocks)))

    @precondition(lambda self: not hasattr(self.pair.plain, "peft_config"))
    @rule()
    def add_a_lora(self):
        config = peft.LoraConfig(target_modules=["up", "conv"], r=2, init_lora_weights=False)
        self.pair.both(lambda model: peft.inject_adapter_in_model(copy.deepcopy(config), model))

    @precondition(lambda self: adapters(self.pair.plain))
    @rule()
    def merge_or_unmerge(self):
        self.pair.both(lambda model: [each.unmerge() if each.merged else each.merge() for each in adapters(model)])

    @rule(duplicate=st.sampled_from(COPIES), number=numbers, reader=readers)
    def copy_it(self, duplicate, number, reader):
        with self.read_meanwhile(reader):
            self.copies.append(self.pair.both(duplicate))
        for each in self.copies[-1]:
            weight(each, number).data.add_(0.5)

    @rule()
    def call_a_shallow_copy(self):
        self.pair.agree(lambda model: copy.copy(model)())

    @rule(chosen=st.lists(numbers, min_size=1, max_size=2), viewed=st.booleans())
    def unfreeze(self, chosen, viewed):
        def prepare(model):
            weights = list(dict.fromkeys(weight(model, number).requires_grad_() for number in chosen))
            weights[0].register_hook(lambda gradient: self.gradients[model].append(gradient.clone()))
            self.optimizers[model] = torch.optim.SGD(weights, lr=0.01), viewed and weights[-1].view(-1)

        self.pair.both(prepare)
        self.step()

    @rule()
    def step(self):
        def descend(model):
            optimizer, _ = self.optimizers[model]
            model.requires_grad_(False)
            for each in optimizer.param_groups[0]["params"]:
                each.requires_grad_()
            if (loss := model().tanh().mean()).requires_grad:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return loss, self.gradients[model]

        if self.optimizers:
            self.pair.agree(descend, torch.enable_grad)

    @precondition(lambda self: self.pair.options["io_backend"] == "threads")
    @rule(failing=st.integers(0, 12), number=numbers, use=st.sampled_from(["call", "copy", "read", "write", "plan"]))
    def fail_a_read(self, failing, number, use):
        def plan(model):
            if model is self.pair.model:
                self.plan_again("leaf_level", 6000, None)

        action = {
            "call": self.pair.run,
            "copy": lambda model: copy.deepcopy(model).state_dict(),
            "read": lambda model: [each + 1 for each in model.parameters()],
            "write": lambda model: weight(model, number).mul_(0.5).shape,
            "plan": plan,
        }[use]
        with torch.no_grad(), failing_read(failing):
            try:
                result = action(self.pair.model)
            except OffloadError as error:
                assert ".safetensors" in str(error)
            else:
                assert_same(result, action(self.pair.plain))
        with suppress(OffloadError):  # the read may have been one ahead of the call
            self.pair.agree(self.pair.run)
        self.pair.agree(self.pair.run)

    @rule(level=levels, threshold=st.sampled_from([0, 200, 6000]), reader=readers)
    def plan_again(self, level, threshold, reader):
        options = self.pair.options | dict(offload_type=level, persistence_threshold=threshold)
        with self.read_meanwhile(reader):
            enable_group_offload(self.pair.model, "cpu", **options)

    @rule(reader=readers)
    def release(self, reader):
        with self.read_meanwhile(reader):
            self.pair.offload.release()


@pytest.mark.filterwarnings("ignore:.*another thread may be using it")
@pytest.mark.parametrize("examples", [20, pytest.param(300, marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_the_twins_never_differ(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=20, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    run_state_machine_as_test(seed(0)(Twins), settings=limits)
