"""The page, in a real browser."""

from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import save_file

from offload_disk.generation.parameters import parse_parameters
from tests.support import models
from tests.support.browser import chromium, emulate
from tests.support.commands import SHORT
from tests.support.loras import lora_for
from tests.support.serving import KEY, TINY, held, serving, until
from tests.support.twins.twin import picture

pytestmark = [pytest.mark.usefixtures("workplace"), pytest.mark.slow]
MARKUP = '<img id="planted" src="x"> & "a fox"\nby night'


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url):
        self.browser.get_log("browser")  # forgets the last test's page
        self.browser.get(url)
        until(lambda: "Weights" in self.text("#weights"), 30)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return until(lambda: self.all(selector), 30)[0]

    def text(self, selector):
        return self.one(selector).text

    def values(self):
        return {each.get_attribute("name"): each.get_property("value") for each in self.all("form [name]")}

    def generate(self, **values):
        for name, value in values.items():
            self.one(f"[name={name}]").clear()
            self.one(f"[name={name}]").send_keys(value)
        self.one("#generate").click()

    def wait_for_results(self, count):
        until(lambda: len(self.all("#gallery button")) == count, 60)

    def errors(self):
        messages = [entry["message"] for entry in self.browser.get_log("browser") if entry["level"] == "SEVERE"]
        return [message for message in messages if "favicon.ico" not in message]  # asked for by a document without one


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield Page(browser)


def test_making_watching_stopping_and_restoring(page):
    save_file(lora_for(models.unet(), "unet"), "style.safetensors")
    picture().save("start.png")
    emulate(page.browser, 1280, 900)
    with serving(f"sd {TINY} --lora style.safetensors:0.8") as served:
        page.open(served.url)
        blank = dict.fromkeys(["prompt", "negative_prompt", "width", "height", "seed", "image", "mask"], "")
        defaults = {"num_inference_steps": "2", "guidance_scale": "7.5", "n": "1", "strength": "0.8"}
        assert page.values() == blank | defaults | {"lora_scales": "0.8"} and "style" in page.text("#loras")

        seed = str(2**64 - 1)
        page.generate(prompt=MARKUP, width="24", seed=seed, num_inference_steps="3", lora_scales="0.5")
        typed = page.values()
        page.wait_for_results(1)
        made = parse_parameters(Image.open("outputs/output.png").info["parameters"])
        assert made.items() >= {"Prompt": MARKUP, "Seed": seed, "Size": "24x16", "Steps": "3"}.items()
        assert made["LoRAs"] == "style.safetensors:0.5"
        assert page.text("#shown-prompt") == MARKUP and not page.all("#planted")
        until(lambda: page.one("#result").get_property("naturalWidth") == 24, 30)
        until(lambda: "on disk. Limited by" in page.text("#weights"), 30)

        with held(after=3):
            page.generate(num_inference_steps="50")
            until(lambda: "Step 3 of 50 · about" in page.text("#queue .state"), 30)
            assert page.one("#preview").get_property("naturalWidth") == 12 and not page.all("#planted")
            page.one("#queue button").click()
        until(lambda: not page.all("#queue li"), 30)
        assert [job["status"] for job in served.jobs().values()] == ["completed", "failed"]

        page.generate(prompt="an owl", num_inference_steps="2", image=str(Path("start.png").resolve()), strength="0.6")
        page.wait_for_results(2)
        assert "Denoising strength: 0.6" in Image.open("outputs/output_2.png").info["parameters"]
        page.all("#gallery button")[1].click()
        assert page.values() == typed | {"height": "16"}
        page.all("#gallery button")[0].click()
        assert page.values()["image"].endswith("start.png") and page.errors() == []

        page.open(served.url)
        page.wait_for_results(2)
        page.all("#gallery button")[0].click()
        assert "choose start.png" in page.text("#problem")
        page.generate(width="20")
        until(lambda: "divisible by 8" in page.text("#problem"), 30)
        assert served.offload.stats().bytes_read > 0
        page.browser.get("about:blank")


def test_a_video_on_a_phone_behind_a_key(page):
    emulate(page.browser, 360, 740, "dark")
    with serving(f"wan {TINY} --frames 5 {SHORT}", KEY) as served:
        page.browser.get(served.url.replace("//", f"//anyone:{KEY}@") + "/icon.svg")  # in place of the browser's dialog
        page.open(served.url)
        assert page.values()["num_frames"] == "5" and "lora_scales" not in page.values()
        page.generate(prompt="waves" * 40)
        until(lambda: page.one("video#result").get_property("videoWidth") == 16, 30)
        assert page.one("html").get_property("scrollWidth") == 360 and page.errors() == []
        page.browser.get("about:blank")
