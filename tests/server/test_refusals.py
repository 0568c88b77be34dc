"""Who is let in, and which requests are refused."""

import io
import socket
from pathlib import Path

import openai
import pytest
from PIL import Image

from offload_disk.server import limits
from tests.support.commands import refusal
from tests.support.serving import KEY, TINY, held, serving

pytestmark = pytest.mark.usefixtures("workplace")


def encoded(size=(16, 16), kind="PNG"):
    Image.new("L", size).save(file := io.BytesIO(), kind)
    return file.getvalue()


def assert_error(response, status, text="", param=None):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and text in error["message"], error
    assert param in (None, error["param"])


def test_wrong_requests_are_refused_before_any_weight_is_read():
    fields = [
        ({"prompt": ""}, "needs prompt.", None),
        ({"prompt": 7}, "string", "prompt"),
        ({"prompt": "a" * 50_001}, "limit is 50,000", None),
        ({"size": "large"}, "WIDTHxHEIGHT", "size"),
        ({"size": "20x20"}, "divisible by 8", None),
        ({"size": "0x16"}, "size must be at least 1", None),
        ({"size": "8200x8"}, "limit is 8,192", None),
        ({"size": "8192x8192"}, "limit is 16,777,216", None),
        ({"n": 17}, "16", "n"),
        ({"num_inference_steps": 1001}, "1000", "num_inference_steps"),
        ({"num_frames": 1001}, "1000", "num_frames"),
        ({"num_frames": 5}, "takes no num_frames", None),
        ({"seconds": 4}, "for videos", "seconds"),
        ({"seed": 2**64}, "less than", "seed"),
        ({"guidance_scale": "nan"}, "finite", "guidance_scale"),
        ({"lora_scales": [1]}, "0 LoRAs", None),
        ({"strength": 0.5}, "needs one", None),
        ({"stream": True}, "not streamed", "stream"),
        ({"steps": 4}, "num_inference_steps", "steps"),
        ({"lora": "style.safetensors"}, "no field", "lora"),
        ({"image": "start.png"}, "No path or address", "image"),
    ]
    uploads = [
        ({"image": (None, "start.png")}, "No path or address"),
        ({"mask": ("mask.png", encoded())}, "Upload the image"),
        ({"image": ("a.png", b"text")}, "a.png is not a PNG"),
        ({"image": ("a.png", encoded(kind="TIFF"))}, "a.png is not a PNG"),
        ({"image": ("a.png", encoded((500, 500))[:60])}, "Cannot read the image a.png:"),
        ({"image": ("a.png", encoded((8001, 8000)))}, "limit is 64,000,000"),
        ([("image[]", ("a.png", encoded()))] * 17, "16"),
    ]
    with serving(f"sd {TINY}") as served:
        post, before = served.http.post, served.offload.stats().bytes_read
        for given, text, param in fields:
            assert_error(post("/v1/images/generations", json={"prompt": "a fox", **given}), 400, text, param)
        for files, text in uploads:
            assert_error(post("/v1/images/edits", data={"prompt": "a fox"}, files=files), 400, text)
        for body in b"", b"[]", b"{", b"[" * 100_000, b'{"prompt": "\\ud800"}', b"\xff":
            assert_error(post("/v1/images/generations", content=body), 400, "JSON")
        too_large = b" " * (limits.JSON_BYTES + 1)
        assert_error(post("/v1/images/generations", content=too_large), 413, "2 MiB")
        assert_error(post("/v1/images/generations", content=iter([too_large])), 413, "2 MiB")  # with no length
        start = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
        form = {"Content-Type": "multipart/form-data; boundary=b"}
        assert_error(post("/v1/images/edits", content=iter([start, *[too_large] * 32]), headers=form), 413, "64 MiB")
        assert_error(post("/v1/images/edits", content=b"no form", headers=form), 400)
        assert_error(post("/v1/videos", json={"prompt": "a fox"}), 400, "makes an image")
        assert_error(served.http.get("/v1/videos?limit=x"), 400, param="limit")
        assert_error(served.http.get("/v1/chat/completions"), 404)
        assert served.offload.stats().bytes_read == before and not served.jobs()


def test_the_limits_on_size_hold_for_an_upload_and_after_upscaling():
    with serving("sd --steps 2 --upscale 2") as served:
        strip = {"image": ("a.png", encoded((8200, 8)))}
        assert_error(served.http.post("/jobs", data={"prompt": "a fox"}, files=strip), 400, "limit is 8,192")
        large = {"prompt": "a fox", "size": "4096x4096", "n": 8}
        assert_error(served.http.post("/jobs", json=large), 400, "limit is 500,000,000")


def test_a_full_queue_refuses_and_recovers(monkeypatch):
    monkeypatch.setattr(limits, "UNFINISHED_JOBS", 2)
    monkeypatch.setattr(limits, "FINISHED_JOBS", 2)
    monkeypatch.setattr(limits, "WAITING_INPUT_PIXELS", 300)
    edit = {"data": {"prompt": "a fox"}, "files": {"image": ("a.png", encoded((4, 4)))}}  # which is held as 16x16
    with serving(f"sd {TINY}") as served:
        with held():
            assert served.http.post("/jobs", **edit).is_success
            assert_error(served.http.post("/jobs", **edit), 429)
            served.start()
            with pytest.raises(openai.RateLimitError):
                served.generate()
        served.wait_for_all()
        served.generate()
        assert len(served.jobs()) == 2 and len(list(Path("outputs").iterdir())) == 3


def test_only_results_are_served_and_an_uploads_name_is_no_path():
    with serving(f"sd {TINY}") as served:
        get = served.http.get
        Path("outputs/private.png").write_bytes(encoded())
        files = {"image": ("../../outputs/a:b.m3u8", encoded())}
        job = served.http.post("/jobs", data={"prompt": "../a fox"}, files=files).json()["id"]
        assert served.wait_for_all()[job]["inputs"] == ["a_b.m3u8.png"]
        assert sorted(file.name for file in Path("outputs").iterdir()) == ["output.png", "private.png"]
        assert get(f"/jobs/{job}/results/0").content == Path("outputs/output.png").read_bytes()
        for path in "private.png", "outputs/private.png", "..%2Fapp.py", "docs", f"jobs/{job}/results/-1":
            assert_error(get(f"/{path}"), 404)
        Path("outputs/private.png").replace("outputs/output.png")
        assert_error(get(f"/jobs/{job}/results/0"), 404, "removed or changed")


def test_other_sites_are_refused():
    foreign = [
        {"Host": "other.test"},
        {"Host": "127.0.0.1.other.test", "Origin": "http://127.0.0.1.other.test"},
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ]
    with serving(f"sd {TINY}") as served:
        assert served.url.startswith("http://127.0.0.1:")
        for headers in foreign:
            assert_error(served.http.get("/", headers=headers), 403)
            assert_error(served.http.post("/jobs", json={"prompt": "a fox"}, headers=headers), 403)
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
        for headers in link, {"Origin": served.url}, {"Host": "localhost:9000"}, {"Host": "[::1]:9000"}:
            assert "default-src 'none'" in served.http.get("/", headers=headers).headers["Content-Security-Policy"]
            assert served.http.get("/", headers=headers).is_success
        assert not served.jobs()


def test_with_a_key_every_route_needs_it():
    with serving(f"sd {TINY}", KEY) as served:
        url = served.client.images.generate(prompt="a fox", response_format="url").data[0].url
        for path in "/", "/page.js", "/form", "/jobs", "/v1/models", url:
            for wrong in b"", b"Bearer ", b"Bearer \xff", b"Basic !", b"Basic \xff", f"Bearer {KEY}x".encode():
                assert_error(served.http.get(path, headers={b"Authorization": wrong.strip()}), 401)
            assert served.http.get(path, auth=("anyone", KEY), headers={"Host": "desk.test"}).is_success
        assert_error(served.http.get("/", auth=("", KEY), headers={"Origin": "http://other.test"}), 403)
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="wrong").images.generate(prompt="a fox")


def test_wrong_flags_are_refused_before_the_model_is_looked_for(monkeypatch):
    Path("file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, problem in {
            f"--port {taken.getsockname()[1]}": "Cannot listen",
            "--api-key short": "at least 16",
            "--api-key ''": "at least 16",
            "--idle-release 10": "such as 90s",
            "--seed 1,2": "one value of each",
            "--port 0 -o file": "Cannot write",
        }.items():
            assert problem in refusal(f"absent {flags}", "serve")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it must not listen"))
    assert "needs --api-key" in refusal("absent --host 0.0.0.0", "serve")
