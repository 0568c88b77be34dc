"""OpenAI's own client against the command."""

import base64
from pathlib import Path

import openai
import pytest
from PIL import Image
from safetensors.torch import save_file

from tests.support import models
from tests.support.commands import SHORT, args, run, twin
from tests.support.loras import lora_for
from tests.support.serving import TINY, held, pictures_of, serving, until
from tests.support.twins.twin import picture

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.filterwarnings("ignore:The Sora API")]


@pytest.mark.slow
def test_a_request_gives_the_file_of_run():
    save_file(lora_for(models.unet(), "unet"), "style.safetensors")
    picture().save("start.png")
    mask = picture().convert("RGBA")
    mask.paste((0, 0, 0, 0), (0, 0, 8, 8))
    mask.save("mask.png")
    prompt = 'a "fox",\n<b>狐</b>'
    extra = {"negative_prompt": "blur", "num_inference_steps": 3, "guidance_scale": 2, "lora_scales": [0.5], "seed": 7}
    with serving(f"sd {TINY} --lora style.safetensors --seed 3") as served:
        images = served.client.images
        assert [model.id for model in served.client.models.list()] == ["sd"]
        answers = {
            "--lora style.safetensors:0.5 --negative-prompt blur --steps 3 --guidance 2 --seed 7 --size 24x16": (
                images.generate(prompt=prompt, size="24x16", quality="hd", extra_body=extra)
            ),
            f"--lora style.safetensors:0.5 --image start.png --mask mask.png {args(strength=0.5)}": images.edit(
                prompt=prompt,
                image=[Path("start.png")],
                mask=Path("mask.png"),
                extra_body={"strength": 0.5, "lora_scales": [0.5]},
            ),
        }
        assert served.offload.stats().bytes_read > 0
    for (flags, answer), saved in zip(answers.items(), ("output.png", "output_2.png"), strict=True):
        run(f"sd -p '{prompt}' {TINY} --seed 3 {flags} -o run.png")
        assert base64.b64decode(answer.data[0].b64_json) == Path("run.png").read_bytes()
        assert Path("outputs", saved).read_bytes() == Path("run.png").read_bytes()


@pytest.mark.slow
def test_seeds_counts_formats_addresses_and_warnings():
    with serving(f"sd {TINY}") as served:
        images = served.client.images
        first, second = (images.generate(prompt="a fox", size="auto") for _ in range(2))
        assert first.seed != second.seed and first.size == "16x16"
        assert served.generate(seed=first.seed).tobytes() == pictures_of(first)[0].tobytes()
        answer = images.generate(prompt="a fox " * 200, n=2, output_format="webp", response_format="url")
        assert "too long" in answer.warnings[0]
        for each, name in zip(answer.data, ("output-1.webp", "output-2.webp"), strict=True):
            assert served.http.get(each.url).content == Path("outputs", name).read_bytes()
            assert Image.open(Path("outputs", name)).format == "WEBP"


def test_a_model_without_a_prompt():
    with serving("ddpm --steps 2 --max-host-memory 1GB") as served:
        assert served.generate("").size == (8, 8)
        with pytest.raises(openai.BadRequestError, match="takes no prompt"):
            served.generate("a fox")


def test_sound_is_left_to_the_page():
    twin("Stable Audio").build().save_pretrained("sound")
    with serving("sound --steps 2") as served:
        with pytest.raises(openai.BadRequestError, match="Use the page"):
            served.generate()
        job = served.start("rain")
        assert served.wait_for_all()[job]["medium"] == "sound" and served.offload.stats().bytes_read > 0
        assert served.http.get(f"/jobs/{job}/results/0").content == Path("outputs/output.wav").read_bytes()


@pytest.mark.slow
def test_a_video_is_a_job():
    flags = f"wan {TINY} --frames 9 --fps 4 --seed 1 {SHORT}"
    with serving(flags) as served:
        videos = served.client.videos
        with held(after=1):
            job, unwanted = (videos.create(prompt="waves", seconds="1") for _ in range(2))
            assert (job.status, job.size, job.seconds) == ("queued", "16x16", "1")
            until(lambda: videos.retrieve(job.id).progress == 49)
            assert videos.retrieve(job.id).status == "in_progress"
            with pytest.raises(openai.NotFoundError, match="in_progress"):
                videos.download_content(job.id)
            assert [each.id for each in videos.list(limit=1)] == [unwanted.id, job.id]
            assert videos.delete(unwanted.id).deleted
        done = videos.poll(job.id, poll_interval_ms=30)
        assert (done.status, done.progress, done.seconds, done.error) == ("completed", 100, "1.25", None)
        content = videos.download_content(job.id).content
        with pytest.raises(openai.NotFoundError):
            videos.retrieve(unwanted.id)
        with pytest.raises(openai.BadRequestError, match="Use /v1/videos"):
            served.generate()
        with pytest.raises(openai.BadRequestError, match="limit is 1,000"):
            videos.create(prompt="waves", seconds="900")
        failed = videos.create_and_poll(prompt="waves", poll_interval_ms=30, extra_body={"guidance_scale": 1e39})
        assert failed.status == "failed" and "NaN" in failed.error.message
        assert served.offload.stats().bytes_read > 0
    run(f"{flags} -p waves --frames 5 -o run.mp4")
    assert content == Path("run.mp4").read_bytes()
    assert [file.name for file in Path("outputs").iterdir()] == ["output.mp4"]
