"""A private name that a later release has moved gives an error that names the release."""

import re

import accelerate
import diffusers
import peft
import pytest
import transformers
from diffusers.hooks import group_offloading
from diffusers.loaders import single_file_utils
from diffusers.models import model_loading_utils
from transformers import core_model_loading

import offload_disk
from offload_disk import OffloadError
from offload_disk.integrations.tested import TESTED
from tests.support import models


def names(library):
    return pytest.raises(OffloadError, match=re.escape(f"{library.__name__} {library.__version__} has changed"))


@pytest.mark.parametrize(
    ("library", "move"),
    [
        (peft, lambda patch: patch.delattr(peft.tuners.tuners_utils, "BaseTunerLayer")),
        (diffusers, lambda patch: patch.setattr(group_offloading, "_GROUP_OFFLOADING", "renamed")),
        (accelerate, lambda patch: patch.setattr(accelerate.hooks, "add_hook_to_module", lambda module, hook: module)),
    ],
)
def test_enabling_names_the_release_and_leaves_the_model_plain(monkeypatch, library, move):
    model = models.flux()
    move(monkeypatch)
    with names(library):
        offload_disk.enable_group_offload(model, "cpu")
    assert offload_disk.offload_of(model) is None


@pytest.mark.parametrize(
    ("library", "owner", "name"),
    [
        (diffusers, model_loading_utils, "load_gguf_checkpoint"),
        (transformers, core_model_loading, "is_env_variable_true"),
    ],
)
def test_loading_names_the_release(monkeypatch, tmp_path, library, owner, name):
    models.flux().save_pretrained(tmp_path)
    monkeypatch.delattr(owner, name)
    with names(library), offload_disk.low_memory_loading():
        diffusers.FluxTransformer2DModel.from_pretrained(tmp_path)


def test_a_newer_release_that_expects_something_else_is_named_with_the_tested_one(monkeypatch, tmp_path):
    models.flux().save_pretrained(tmp_path)
    monkeypatch.setattr(diffusers, "__version__", "99.0.0")
    monkeypatch.setattr(single_file_utils, "load_single_file_checkpoint", lambda *args, **kwargs: {}.metadata)
    with names(diffusers) as raised, offload_disk.low_memory_loading():
        diffusers.FluxTransformer2DModel.from_single_file(tmp_path / "diffusion_pytorch_model.safetensors")
    assert f"diffusers=={TESTED['diffusers']}" in str(raised.value)
