"""What requests share, and that the server keeps working."""

import gc
import http.client
import json
import re
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import httpx2
import numpy as np
import openai
import psutil
import pytest
import torch
from PIL import Image

from offload_disk.api import what_was_shared
from offload_disk.io import trim_heap
from offload_disk.runtime.transfer.host import HostTransport
from offload_disk.server import limits
from tests.support.commands import SHORT, STREAMED, pixels, plain
from tests.support.serving import TINY, after_each_step, held, serving, until

pytestmark = pytest.mark.usefixtures("workplace")
FLUX = f"flux {TINY} {SHORT}"


def bytes_for(served, function, *arguments, **keywords):
    before = served.offload.stats().bytes_read
    function(*arguments, **keywords)
    return served.offload.stats().bytes_read - before


def expected(pipe, prompt, seed):
    return pixels(pipe, prompt=prompt, generator=torch.Generator().manual_seed(seed))[0]


def fit_only_16_pixels(monkeypatch, cls):
    prepare_latents = cls.prepare_latents

    def on_a_small_card(self, count, channels, height, *others):
        if height > 16:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return prepare_latents(self, count, channels, height, *others)

    monkeypatch.setattr(cls, "prepare_latents", on_a_small_card)


def test_a_new_seed_reads_no_encoder():
    with serving(f"{FLUX} --exclude-modules transformer,vae") as served:  # so all reads are the encoders'
        served.generate("a fox")
        assert bytes_for(served, served.generate, "an owl", seed=1) > 0
        assert bytes_for(served, served.generate, "an owl", seed=2) == 0


def test_a_new_prompt_reads_no_resident_weight():
    with serving(f"{FLUX} --max-host-memory 1GB") as served:
        assert bytes_for(served, served.generate, "a fox") > 0
        assert bytes_for(served, served.generate, "an owl") == 0


def test_an_idle_server_releases_the_weights_and_reads_them_again():
    with serving(f"{FLUX} --max-host-memory 1GB --idle-release 0.1s --seed 1") as served:
        first = served.generate()
        until(lambda: "left memory" in served.http.get("/jobs").json()["weights"])
        before = served.offload.stats().bytes_read
        assert served.generate().tobytes() == first.tobytes()
        assert served.offload.stats().bytes_read > before


@pytest.mark.slow
def test_eight_requests_a_step_apart_read_at_most_a_quarter(monkeypatch):
    with serving(f"{FLUX} --steps 20 --exclude-modules text_encoder,text_encoder_2,vae") as served:
        served.generate(num_inference_steps=2)
        alone, started, wait = bytes_for(served, served.generate, "alone"), [], HostTransport.wait

        def wait_for_a_slow_disk(transport, transfer):
            """More than four run together only if steps wait for weights."""
            if transfer.views is None and 4 <= len(started) <= 6:
                time.sleep(0.1)
            return wait(transport, transfer)

        monkeypatch.setattr(HostTransport, "wait", wait_for_a_slow_disk)

        def start_the_next():
            steps = [job["step"] for job in served.jobs().values() if job["status"] != "completed"]
            # This runs for each job's step, oldest first, so the first job's step tells how many should have come.
            if len(steps) < 8 and len(steps) <= steps[0] + 1 and len(started) < 7:
                started.append(served.start(f"prompt {len(steps)}"))

        def stagger():
            with after_each_step(start_the_next):
                served.start()
                assert all(job["status"] == "completed" for job in served.wait_for_all().values())

        share = bytes_for(served, stagger) / (8 * alone)
        print(f"They read {share:.3f} of the bytes.")
        assert len(started) == 7 and 1 / 8 < share <= 0.25


def test_failed_stopped_and_abandoned_requests_spare_the_others(monkeypatch):
    fit_only_16_pixels(monkeypatch, diffusers.StableDiffusionPipeline)
    with serving(f"sd {TINY} --together 8") as served, ThreadPoolExecutor() as pool:
        with held() as reached:
            good = pool.submit(served.generate, seed=1)
            reached.wait()
            too_large, overflowing = (
                pool.submit(served.generate, **fields) for fields in ({"size": "32x32"}, {"guidance_scale": 1e39})
            )
            stopped = served.start(num_inference_steps=500)
            leaving = http.client.HTTPConnection(served.url.removeprefix("http://"))
            leaving.request("POST", "/v1/images/generations", json.dumps({"prompt": "a", "num_inference_steps": 500}))
            until(lambda: len(served.jobs()) == 5)
            leaving.close()
            served.http.post(f"/jobs/{stopped}/stop").raise_for_status()
        for future, problem in (too_large, "ran out of memory. Lower .*size"), (overflowing, "NaN"):
            with pytest.raises(openai.InternalServerError, match=problem) as raised:
                future.result()
            assert raised.value.response.headers["X-Should-Retry"] == "false"
        assert np.array_equal(good.result(), expected(plain("sd"), "a fox", 1))
        codes = [job["error"]["code"] for job in served.wait_for_all().values() if job["error"]]
        assert sorted(codes) == ["failed", "failed", "stopped", "stopped"]
        assert served.generate(seed=1).tobytes() == good.result().tobytes()
        assert len(list(Path("outputs").iterdir())) == 2 and served.offload.stats().bytes_read > 0


def test_a_result_that_cannot_be_saved_is_an_error():
    with serving(f"sd {TINY}") as served:
        Path("outputs").rmdir()
        Path("outputs").touch()
        with pytest.raises(openai.InternalServerError, match="Cannot write in outputs"):
            served.generate()
        Path("outputs").unlink()
        assert served.generate().tobytes() == Image.open("outputs/output.png").tobytes()


def test_shutting_down_answers_those_who_wait():
    with ThreadPoolExecutor(1) as pool, serving(f"sd {TINY}") as served:
        waiting = pool.submit(served.generate, num_inference_steps=900)
        until(lambda: any(job["step"] for job in served.jobs().values()))
        served.server.should_exit = True
        assert waiting.exception().status_code == 503
    assert not list(Path("outputs").iterdir())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive)])
def test_ctrl_c_ends_it_cleanly(number):
    command = [sys.executable, "-m", "offload_disk", *shlex.split(f"serve sd {STREAMED} {TINY} --port 0")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://[\d.:]+", line)))
            with httpx2.Client(base_url=url, trust_env=False, timeout=100) as client:
                client.post("/v1/images/generations", json={"prompt": "a fox"}).raise_for_status()
                client.post("/jobs", json={"prompt": "a fox", "num_inference_steps": 900}).raise_for_status()
                until(lambda: client.get("/jobs").json()["jobs"][1]["step"])
                process.send_signal(number)
                printed, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, printed, errors) == (0, "Saved outputs/output.png\nStopped.\n", "")
    assert [file.name for file in Path("outputs").iterdir()] == ["output.png"]


@pytest.mark.slow
def test_64_at_once_are_all_answered_with_their_own_bits():
    requests = [(f"fox {seed % 5}", seed) for seed in range(64)]
    with serving(FLUX) as served, ThreadPoolExecutor(64) as pool:
        with held():
            answers = [pool.submit(served.generate, prompt, seed=seed) for prompt, seed in requests]
            until(lambda: len(served.jobs()) == 64)
        pictures = [answer.result() for answer in answers]
        assert what_was_shared(served.offload).most_together > 1 and served.offload.stats().bytes_read > 0
    pipe = plain("flux")
    for picture, request in zip(pictures, requests, strict=True):
        assert np.array_equal(picture, expected(pipe, *request))
    assert len({picture.tobytes() for picture in pictures}) == len(list(Path("outputs").iterdir())) == 64


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
def test_memory_threads_and_descriptors_are_level_after_500_requests(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_JOBS", 50)  # so that the list is full at the first sample
    fit_only_16_pixels(monkeypatch, diffusers.FluxPipeline)
    own, samples = psutil.Process(), []
    with serving(FLUX) as served, ThreadPoolExecutor(4) as pool:

        def request(number):
            fields = {"prompt": f"fox {number}", "size": "16x16" if number % 10 else "32x32"}
            return served.http.post("/v1/images/generations", json=fields).status_code

        for first in range(0, 500, 100):
            assert sorted(pool.map(request, range(first, first + 100))) == [200] * 90 + [500] * 10
            until(lambda: served.offload._submissions._thread is None)
            gc.collect()
            trim_heap()  # or RSS goes up and down by some 10 MB
            samples.append((own.memory_info().rss, own.num_threads(), own.num_fds(), len(gc.get_objects())))
        assert served.offload.stats().bytes_read > 0
    print(*samples, sep="\n")
    growth = np.max(samples[2:], axis=0) - np.max(samples[:2], axis=0)
    # Pools start threads and connections on demand, and a new thread brings an arena of the allocator.
    assert (growth <= ((4 + 10 * max(growth[1], 0)) << 20, 2, 2, 400)).all(), samples
