"""A checkpoint that is not whole is refused by name, in one line, and a harmless oddity is not."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from offload_disk.errors import OffloadError
from offload_disk.recipes.damage import check_file
from tests.support import models
from tests.support.commands import SHORT, SMALL, assert_saved, pixels, plain, refusal, run

pytestmark = pytest.mark.usefixtures("workplace")
UNET, ENCODER = Path("copy/unet/diffusion_pytorch_model.safetensors"), Path("copy/text_encoder/model.safetensors")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def zero_from(path, start):
    size = path.stat().st_size
    os.truncate(path, start)
    os.truncate(path, size)


def add(path, name):
    save_file({key: value.clone() for key, value in load_file(path).items()} | {name: torch.ones(1)}, path)


def first_weight(path, word):
    return next(name for name in load_file(path) if word in name and name.endswith(".weight"))


def lose_a_shard():
    shutil.rmtree("copy/unet")
    models.unet().save_pretrained("copy/unet", max_shard_size="100KB")
    min(Path("copy/unet").glob("*-00002-*")).unlink()


DAMAGE = {
    "cut": (lambda: os.truncate(UNET, 50_000), str(UNET), True),
    "half is zeros": (lambda: zero_from(UNET, UNET.stat().st_size // 2), "download is unfinished", True),
    "pointer": (lambda: UNET.write_text(POINTER), "Git LFS pointer", True),
    "web page": (lambda: UNET.write_text("<!DOCTYPE html><title>Log in</title>"), "a web page", True),
    "no config": (lambda: os.remove("copy/text_encoder/config.json"), "no config.json for text_encoder", True),
    "no shard": (lose_a_shard, "has no diffusion_pytorch_model-00002", True),
    "no weights": (UNET.unlink, "has no weights of unet.", False),
    "no tokenizer": (lambda: shutil.rmtree("copy/tokenizer"), "copy has no folder for tokenizer.", False),
    "no vocabulary": (lambda: os.remove("copy/tokenizer/tokenizer.json"), "no vocabulary for tokenizer", False),
    "pointer for it": (lambda: Path("copy/tokenizer/tokenizer.json").write_text(POINTER), "Git LFS pointer", False),
    "other denoiser": (lambda: shutil.copy(ENCODER, UNET), "The file of unet has no weight conv_in.bias", False),
    "other encoder": (lambda: shutil.copy(UNET, ENCODER), "The file of text_encoder has no weight", False),
    "unused scale": (lambda: add(UNET, "conv_in.weight_scale"), "does not use: conv_in.weight_scale", False),
    "encoder's scale": (lambda: add(ENCODER, f"{first_weight(ENCODER, 'q_proj')}_scale"), "q_proj.weight_scale", False),
    "further layer": (lambda: add(ENCODER, "encoder.layers.9.mlp.fc1.bias"), "layers.9.mlp.fc1.bias", False),
}


@pytest.mark.parametrize(("damage", "message", "plan_sees_it"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(damage, message, plan_sees_it):
    shutil.copytree("sd", "copy")
    damage()
    assert message in refusal(f"copy {SMALL}")
    assert not plan_sees_it or message in refusal("copy", "plan")


def test_an_encoder_may_be_saved_with_the_rest_of_its_model():
    whole = models.t5(1, transformers.T5ForConditionalGeneration, tie_word_embeddings=False)
    whole.save_pretrained("t5")
    run(f"flux {SMALL} {SHORT} --component text_encoder_2=t5")
    assert_saved(
        "output.png", pixels(plain("flux", text_encoder_2=transformers.T5EncoderModel.from_pretrained("t5")))[0]
    )


def test_weights_that_are_zero_are_told_from_a_download_that_stopped(tmp_path):
    table = models.noise(512, 64)
    table[-40:] = 0
    save_file({"a": models.noise(512, 64), "b": table, "c": torch.zeros(64, 64)}, file := tmp_path / "a.safetensors")
    check_file(file)
    zero_from(file, file.stat().st_size - 30_000)
    with pytest.raises(OffloadError, match="ends in zeros"):
        check_file(file)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float8_e5m2, torch.float8_e4m3fn])
def test_an_unfinished_download_of_quantized_weights_is_refused(dtype, tmp_path):
    weights = {name: torch.full((512, 64), 7, dtype=torch.uint8).view(dtype) for name in "abcd"}
    save_file(weights, file := tmp_path / "a.safetensors")
    check_file(file)
    zero_from(file, file.stat().st_size - 20_000)
    with pytest.raises(OffloadError, match="ends in zeros"):
        check_file(file)
