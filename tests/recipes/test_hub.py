"""What is downloaded, and what is said when the hub gives nothing."""

import json
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
from safetensors.torch import save_file

from offload_disk.errors import OffloadWarning
from offload_disk.recipes.parts import Part
from offload_disk.recipes.sources import find
from tests.support import models
from tests.support.commands import SHORT, SMALL, assert_saved, invoke, pixels, plain, refusal, run
from tests.support.hub import STALL, local_hub
from tests.support.loras import lora_for


@pytest.fixture
def hub(workplace, tmp_path, monkeypatch):
    monkeypatch.setattr("offload_disk.recipes.hub.RETRY_SECONDS", (0, 0))
    with local_hub(tmp_path / "cache") as hub:
        hub.add("maker/flux", tmp_path / "flux")
        yield hub


def test_a_user_who_has_the_weights_downloads_only_configs_and_tokenizers(hub):
    pipe = models.flux_pipeline(seed=3)
    pipe.save_pretrained("mine")
    names = "transformer", "vae", "text_encoder", "text_encoder_2"
    for name in names:
        next(Path("mine", name).glob("*.safetensors")).rename(f"{name}.safetensors")
    run(f"maker/flux {SMALL} {SHORT} " + " ".join(f"--component {name}={name}.safetensors" for name in names))
    assert_saved("output.png", pixels(pipe)[0])
    assert hub.downloads and not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_plan_and_a_mistake_download_no_weights(hub):
    remote, local = (
        json.loads(invoke(f"{name} --json --disk-speed 1GB/s", "plan").stdout) for name in ("maker/flux", "flux")
    )
    assert remote["components"] == local["components"]
    assert "the least that can work" in invoke(f"maker/flux {SMALL} --device cpu --max-host-memory 1kB").stderr
    assert "downloads no weights" in refusal(
        "flux --denoiser maker/flux/vae/diffusion_pytorch_model.safetensors", "plan"
    )
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


@pytest.mark.slow
def test_what_has_run_once_runs_offline_and_an_address_keeps_its_revision(hub, tmp_path, monkeypatch):
    for seed, branch in enumerate(("main", "v2")):
        (tmp_path / branch).mkdir()
        save_file(lora_for(models.flux(), "transformer", seed), tmp_path / branch / "style.safetensors")
        hub.add("artist/style", tmp_path / branch, branch)
    models.flux_pipeline(seed=1).save_pretrained("other")
    hub.add("maker/other", tmp_path / "other", "old")
    line = f"maker/flux {SMALL} {SHORT} --lora https://huggingface.co/artist/style/tree/v2"
    line += " --component vae=https://huggingface.co/maker/other/tree/old/vae"
    run(line)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    run(f"{line} -o offline.png")
    pipe = plain("flux", vae=plain("other").vae)
    pipe.load_lora_weights("v2", weight_name="style.safetensors")
    for name in "output.png", "offline.png":
        assert_saved(name, pixels(pipe)[0])


@pytest.mark.parametrize(
    ("status", "message"),
    [(403, "denies access (403)"), (429, "limits your requests"), (503, "fault of its own (503)")],
)
def test_the_hubs_answer_is_told(hub, status, message):
    hub.fault = lambda method, path: status
    assert message in refusal("maker/flux -p a")


def test_what_the_hub_lacks_is_named(hub):
    assert "neither here nor on the hub" in refusal("maker/flax -p a")
    assert "no such revision" in refusal("maker/flux -p a --revision v9")
    assert "has no vea.safetensors" in refusal("flux -p a --component vae=maker/flux/vea.safetensors")


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.slow
def test_a_plan_of_a_later_commit_leaves_the_earlier_one_to_run_offline(hub, tmp_path, monkeypatch):
    run(f"maker/flux {SMALL} {SHORT} -o online.png")
    models.flux_pipeline(seed=1).save_pretrained("later")
    hub.add("maker/flux", tmp_path / "later")
    assert invoke("maker/flux --disk-speed 1GB/s", "plan").exit_code == 0
    go_offline(monkeypatch)
    with pytest.warns(OffloadWarning, match="earlier commit"):
        run(f"maker/flux {SMALL} {SHORT} -o offline.png")
    assert_saved("offline.png", pixels(plain("flux"))[0])
    assert huggingface_hub.hf_hub_download("maker/flux", "vae/diffusion_pytorch_model.safetensors")  # for others too


def commit(hub, **files):
    folder = Path(f"commit-{len(hub.commits)}")
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    hub.add("artist/styles", folder)


def text_of(name):
    return find(f"artist/styles/{name}", "--lora").fetch().read_text()


@pytest.mark.filterwarnings("ignore:Using the earlier commit")
def test_offline_each_file_comes_from_the_last_commit_at_which_it_was_used(hub, monkeypatch):
    commit(hub, ink="1", oil="1")
    assert text_of("ink") + text_of("oil") == "11"
    commit(hub, ink="2", oil="2", wax="2")
    assert text_of("oil") + text_of("wax") == "22"
    commit(hub, ink="3", oil="3", wax="3", clay="3")
    huggingface_hub.hf_hub_download("artist/styles", "clay")  # as another program would
    go_offline(monkeypatch)
    assert [text_of(name) for name in ("ink", "oil", "wax", "clay")] == ["1", "2", "2", "3"]


def test_a_commit_that_was_asked_for_by_its_hash_is_never_taken_for_the_branch(hub, monkeypatch):
    commit(hub, ink="1")
    find("artist/styles/ink", "--lora", hub.branches["artist/styles", "main"]).fetch()
    go_offline(monkeypatch)
    assert "cannot be reached" in refusal("flux -p a --component vae=artist/styles/ink")


def test_an_outage_is_blamed_for_what_the_cache_lacks(hub):
    find("maker/flux", "MODEL").fetch(["model_index.json"])
    hub.fault = lambda method, path: 429
    assert "limits your requests" in refusal("maker/flux -p a")


@pytest.fixture
def short_timeouts(monkeypatch):
    for name in "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT":
        monkeypatch.setattr(huggingface_hub.constants, name, 1)


@pytest.mark.parametrize("fault", [429, 502, STALL])
def test_a_request_that_fails_once_is_repeated(hub, short_timeouts, fault):
    seen = set()
    hub.fault = lambda method, path: fault if path not in seen and not seen.add(path) else None
    assert find("maker/flux/vae", "MODEL").header("diffusion_pytorch_model.safetensors")
    assert len(seen) == 2


def test_a_hub_that_never_answers_is_given_up(hub, short_timeouts, monkeypatch):
    monkeypatch.setattr("offload_disk.recipes.hub.RETRY_SECONDS", ())
    hub.fault = lambda method, path: STALL
    assert "does not answer in time" in refusal("maker/flux -p a")


@contextmanager
def interrupted_in_a_stall(hub):
    if not hasattr(signal, "pthread_kill"):
        pytest.skip("needs POSIX signals")

    def press_ctrl_c():
        hub.stalled.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_does_not_wait_for_a_stalled_header(hub, monkeypatch):
    monkeypatch.setattr("offload_disk.recipes.hub.RETRY_SECONDS", ())  # so the reader ends with the server
    part, before = Part("vae", diffusers.AutoencoderKL, find("maker/flux/vae", "MODEL")), set(threading.enumerate())
    hub.fault = lambda method, path: STALL
    with interrupted_in_a_stall(hub):
        assert part.stored
    readers = [thread for thread in set(threading.enumerate()) - before if "read_from" in thread.name]
    assert readers and all(thread.daemon for thread in readers)


def test_ctrl_c_ends_a_download_and_leaves_no_partial_file(hub, tmp_path):
    shards = {f"shard{number}": str(number) for number in range(9)}
    commit(hub, **shards)
    hub.fault = lambda method, path: STALL if method == "GET" and "shard" in path and "shard0" not in path else None
    with interrupted_in_a_stall(hub):
        find("artist/styles", "MODEL").fetch(shards)
    assert not list((tmp_path / "cache").rglob("*.incomplete"))
    hub.fault = lambda method, path: None
    find("artist/styles", "MODEL").fetch(shards)
    assert hub.downloads == [f"artist/styles/{name}" for name in shards]
