"""A result that would be wrong is an error or has a warning, and one that is right has neither."""

import re
import warnings
from pathlib import Path

import diffusers
import pytest
import torch

from offload_disk.errors import OffloadWarning
from tests.support import models
from tests.support.commands import SHORT, SMALL, STREAMED, args, invoke, run, saved_twin, twin
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")


def notices(line):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(line)
    return [str(each.message) for each in caught if each.category is OffloadWarning]


@pytest.mark.parametrize(
    ("layer", "what"),
    [
        ("transformer.x_embedder", "Denoising step 1"),
        ("text_encoder_2.encoder.final_layer_norm", "Encoding the prompt"),
        ("vae.decoder.conv_in", "Decoding with the vae"),
        ("vae.encoder.conv_in", "Encoding with the vae"),
    ],
)
def test_an_overflow_is_an_error_that_says_where(layer, what):
    pipe = models.flux_pipeline()
    name, path = layer.split(".", 1)
    weight = getattr(pipe, name).get_submodule(path).weight.data
    weight *= 60_000 / weight.abs().max()  # each weight fits fp16, and their sums do not
    pipe.to(dtype=torch.float16).save_pretrained("model")
    picture().save("a.png")
    result = invoke(f"{STREAMED} model {SMALL} {SHORT} {'--image a.png' * ('vae.encoder' in layer)}")
    assert result.exit_code == 1 and re.search(rf"error: {what} gave NaN.*--dtype bf16", result.stderr), result.output
    assert not Path("output.png").exists()


def test_an_overflow_stops_its_own_generation_at_its_step_and_reads_stay_shared(monkeypatch):
    step, steps = diffusers.DDIMScheduler.step, []

    def failing_at_second_step(self, prediction, timestep, sample, generator=None, return_dict=True):
        steps.append(seed := generator.initial_seed())
        prediction = prediction * torch.inf if seed == 2 and steps.count(2) == 2 else prediction
        return step(self, prediction, timestep, sample, generator=generator, return_dict=return_dict)

    monkeypatch.setattr(diffusers.DDIMScheduler, "step", failing_at_second_step)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        result = invoke(f"{STREAMED} sd {SMALL} --steps 4 --seed 1,2 --together 2")
    assert result.exit_code == 1 and "Denoising step 2 gave NaN" in result.stderr
    assert steps == [1, 2, 1, 2, 1, 1] and len(list(Path("outputs").glob("*.png"))) == 1
    assert not any("one by one" in str(each.message) for each in said)


def test_nan_that_reaches_the_pixels_in_another_way_is_an_error(monkeypatch):
    monkeypatch.setattr(diffusers.image_processor.VaeImageProcessor, "denormalize", lambda self, x: x * torch.nan)
    result = invoke(f"{STREAMED} sd {SMALL}")
    assert result.exit_code == 1 and "Decoding gave NaN" in result.stderr


def test_the_end_of_a_long_prompt_is_quoted_once():
    line = f"wan --steps 1 --size 16 --frames 1 {SHORT}"
    assert notices(f"{line} -p 'a fox in snowy' --negative-prompt fog") == []  # 15 tokens and the closing one
    (message,) = notices(f"{line} -p 'a fox in snowy woods' --seed 1,2")
    assert "16 tokens of the text_encoder" in message and '"woods"' in message


def test_a_prompt_that_is_cut_after_it_is_encoded_is_quoted_too():
    saved_twin("Qwen-Image", "qwen")
    line = f"qwen --steps 1 --size 16 --guidance 1 -p '{'a fox ' * 50}in woods'"
    assert notices(f"{line} {args(max_sequence_length=1024)}") == []
    (message,) = notices(f"{line} {args(max_sequence_length=400)}")
    assert "inwoods" in message.replace(" ", "")


def test_a_negative_prompt_is_called_ignored_only_where_it_is():
    pipe = twin("Chroma").build()
    pipe.transformer.register_to_config(guidance_embeds=False)  # the inpainting pipeline needs this key
    pipe.save_pretrained("chroma")
    picture().save("a.png")
    line = f"{SMALL} {SHORT} --negative-prompt fog --image a.png --mask a.png"
    assert notices(f"chroma {line} --guidance 3") == []
    assert "ignores --negative-prompt" in notices(f"flux {line}")[0]
