"""Random sequences of changes, applied to a plain model and to its offloaded twin."""

import copy
import pickle
import tempfile
from pathlib import Path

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

from offload_disk import enable_group_offload
from tests.support.pairs import SETUPS, WIDTH, Block, Pair, assert_same

numbers = st.integers(0, 999)
modes = st.sampled_from([torch.no_grad, torch.inference_mode])
VIEWS = [lambda w: w, lambda w: w.data, lambda w: w[1:], lambda w: w.data.transpose(0, -1)[::2]]
WRITES = [lambda w: w.mul_(0.75), lambda w: w.add_(0.01), lambda w: w.copy_(w.flip(0)), lambda w: w.uniform_(-0.3, 0.3)]


def pick(model, number):
    names = [name for name, _ in model.named_parameters()]
    return names[number % len(names)]


def weight(model, number):
    return model.get_parameter(pick(model, number))


def adapters(model):
    return [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]


class Twins(RuleBasedStateMachine):
    pair = None

    @initialize(setup=st.sampled_from(list(SETUPS)))
    def build(self, setup):
        self.folder = tempfile.TemporaryDirectory()
        self.pair = Pair(Path(self.folder.name), SETUPS[setup])

    def teardown(self):
        if self.pair is not None:
            with self.folder:
                self.pair.agree(lambda model: (model(), model.state_dict()))
                assert all(path.read_bytes() == content for path, content in self.pair.checkpoints.items())
                self.pair.offload.close(restore=True)
                self.pair.agree(lambda model: (model(), model.state_dict()))

    @rule(mode=modes | st.just(torch.enable_grad), autocast=st.booleans())
    def call(self, mode, autocast):
        with torch.autocast("cpu", enabled=autocast and self.pair.plain.shift.dtype == torch.float32):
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

    @rule()
    def pickle_it(self):
        assert_same(pickle.loads(pickle.dumps(self.pair.model)).state_dict(), self.pair.plain.state_dict())

    @rule(level=st.sampled_from(["block_level", "leaf_level"]), threshold=st.sampled_from([0, 200, 6000]))
    def plan_again(self, level, threshold):
        options = self.pair.options | dict(offload_type=level, persistence_threshold=threshold)
        enable_group_offload(self.pair.model, "cpu", **options)

    @rule()
    def release(self):
        self.pair.offload.release()


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_the_twins_never_differ(examples):
    limits = settings(
        max_examples=examples, stateful_step_count=20, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    run_state_machine_as_test(seed(0)(Twins), settings=limits)
