"""Long and weighted prompts, beside embeddings made by hand. The tiny tokenizer has a token for each letter."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from offload_disk.errors import OffloadWarning
from offload_disk.generation.long_prompts import reporting_cut_prompts, watching_tokenizers
from offload_disk.generation.prompt_syntax import fragments_of, syntax_warnings
from offload_disk.generation.stored import read_settings
from tests.support import models
from tests.support.commands import SHORT, args, assert_saved, pixels, plain, run, saved_twin
from tests.support.tokenizers import MAX_LENGTH, chat_tokenizer

pytestmark = pytest.mark.usefixtures("workplace")

TINY = "--steps 2 --size 16"
LONG = "'a (red:1.5) lighthouse at (dusk:0.5)'"
WINDOWS = ["a red lighthouse", "at dusk"]
WEIGHTS = [[1, 1, *[1.5] * 3], [1, 1, 1, *[0.5] * 4]]  # from the start token on


def by_hand(encode, windows, weights=((), ())):
    """`encode` gives the embeddings of one text."""
    pieces = []
    for text, factors in zip(windows, weights, strict=True):
        embeddings, empty = encode(text).clone(), encode("")
        for at, factor in enumerate(factors):
            if factor != 1:
                embeddings[:, at] = empty[:, at] + factor * (embeddings[:, at] - empty[:, at])
        pieces.append(embeddings)
    return torch.cat(pieces, 1)


def output_of(encoder, tokenizer, text):
    with torch.no_grad():
        return encoder(tokenizer(text, padding="max_length", return_tensors="pt").input_ids, output_hidden_states=True)


@pytest.mark.filterwarnings("error::offload_disk.errors.OffloadWarning")
def test_sd_reads_every_window_and_weight():
    run(f"sd -p {LONG} --negative-prompt '(fog:2)' {TINY} --count 2")
    pipe = plain("sd")

    def encode(text):
        return output_of(pipe.text_encoder, pipe.tokenizer, text)[0]

    positive, negative = by_hand(encode, WINDOWS, WEIGHTS), by_hand(encode, ["fog", ""], [[1, 2, 2, 2], []])
    expected = pixels(
        pipe, prompt=None, prompt_embeds=positive, negative_prompt_embeds=negative, num_images_per_prompt=2
    )
    assert_saved("output-2.png", expected[1])
    assert read_settings("output-2.png").settings["Prompt weighting"] == "True"


def test_sdxl_weighs_each_encoder_s_own_prompt():
    models.sdxl_pipeline().save_pretrained("sdxl")
    run(f"sdxl -p {LONG} {TINY} {args(prompt_2='(ink:1.2)')}")
    pipe = plain("sdxl")
    first, second = (
        lambda text, pair=pair: output_of(*pair, text).hidden_states[-2]
        for pair in ((pipe.text_encoder, pipe.tokenizer), (pipe.text_encoder_2, pipe.tokenizer_2))
    )
    embeddings = torch.cat([by_hand(first, WINDOWS, WEIGHTS), by_hand(second, ["ink", ""], [[1, *[1.2] * 3], []])], -1)
    pooled = output_of(pipe.text_encoder_2, pipe.tokenizer_2, "ink")[0]
    assert_saved("output.png", pixels(pipe, prompt=None, prompt_embeds=embeddings, pooled_prompt_embeds=pooled)[0])


@pytest.mark.filterwarnings("ignore:The prompt is too long for the 16 tokens of the text_encoder_3")
def test_sd_3_has_t5_s_tokens_once_after_the_windows():
    pipe = saved_twin("Stable Diffusion 3", "sd3")
    run(f"sd3 -p {LONG} {TINY} {SHORT} --guidance 1")

    @torch.no_grad()
    def encode(text):
        return pipe.encode_prompt(text, None, " ".join(WINDOWS), max_sequence_length=MAX_LENGTH)

    clip = by_hand(lambda text: encode(text)[0][:, :MAX_LENGTH], WINDOWS, WEIGHTS)
    first, _, pooled, _ = encode(WINDOWS[0])
    embeddings = torch.cat([clip, first[:, MAX_LENGTH:]], 1)
    expected = pixels(pipe, prompt=None, prompt_embeds=embeddings, pooled_prompt_embeds=pooled, guidance_scale=1)
    assert_saved("output.png", expected[0])


@pytest.mark.parametrize(("flags", "prompt"), [("", r"\(a\) (b) [c]"), ("--literal-prompts", LONG.strip("'"))])
@pytest.mark.filterwarnings("ignore:The prompt is too long")
def test_a_prompt_without_syntax_gives_the_pipeline_s_picture(flags, prompt):
    run(f"sd -p '{prompt}' {TINY} {flags}")
    assert_saved("output.png", pixels(plain("sd"), prompt=prompt)[0])
    assert "Prompt weighting" not in read_settings("output.png").settings


def test_a_model_that_cannot_follow_a_weight_reads_it_as_text_and_says_so():
    with pytest.warns(OffloadWarning, match=r"'\(ox:1.3\)' is read as plain text"):
        run(f"flux -p '(ox:1.3)' {TINY} {SHORT}")
    assert_saved("output.png", pixels(plain("flux"), prompt="(ox:1.3)")[0])


def test_a_word_longer_than_a_window_is_divided():
    with warnings.catch_warnings(action="error", category=OffloadWarning):
        run(f"sd -p {'a' * 14}{'b' * 14} {TINY} -o joined.png")
    run(f"sd -p '{'a' * 14} {'b' * 14}' {TINY} -o apart.png")
    assert_saved("joined.png", Image.open("apart.png"))


@pytest.mark.parametrize(
    ("prompt", "fragments"),
    [
        ("a (red fox:1.3), b", [("a ", 1), ("red fox", 1.3), (", b", 1)]),
        ("(a (b:2) c: .5 )", [("a ", 0.5), ("b", 1), (" c", 0.5)]),
        (r"(miku \(cosplay\):1.2)", [(r"miku \(cosplay\)", 1.2)]),
        (":) (a:-1) (", [(":) ", 1), ("a", -1), (" (", 1)]),
        *((text, [(text, 1)]) for text in ["(16:9)", "(year:2024)", "(a)1.3 b++", r"\(a:1.3\)", "(:2)", "(" * 50_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_one_form_is_syntax(prompt, fragments):
    assert fragments_of(prompt) == fragments


def test_other_programs_syntax_gets_a_warning():
    for text in "<lora:ink:0.8>", "embedding:bad", "BREAK", "((fox))", "[fox:owl:0.5]", "{fox|owl}", "(fox:99)":
        [message] = syntax_warnings([f"a {text} b"] * 2, follows_weights=True)
        assert repr(text) in message
    assert not syntax_warnings(['a (fox:1.2), [sic] <3 {"json": 1} breakfast'], follows_weights=True)


@pytest.mark.parametrize(
    ("attributes", "argument", "before", "rest"),
    [
        ({"prompt_template_encode_start_idx": 4}, 6, "", "owl"),
        ({"max_sequence_length": 10}, None, "", "owl"),
        ({"prompt_template_encode_start_idx": 4}, 6, "<|image_pad|>", None),
        ({"prompt_template_encode_start_idx": {"image": 4}}, 6, "", None),
    ],
    ids=["Qwen-Image-Layered", "H3-Image", "Qwen-Image-Edit", "JoyImage"],
)
def test_a_prompt_that_the_pipeline_cuts_itself_is_quoted(attributes, argument, before, rest):
    pipe, notes = SimpleNamespace(components={"tokenizer": chat_tokenizer()}, **attributes), []
    with watching_tokenizers(pipe), reporting_cut_prompts(pipe, argument, notes.append):
        pipe.components["tokenizer"](f"{before}a fox and owl")
    assert [note.split('"')[1].replace(" ", "") for note in notes] == ([rest] if rest else [])
