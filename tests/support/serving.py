"""`offload-disk serve` on a thread of this process, on loopback."""

import base64
import io
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import httpx2
import openai
from PIL import Image

from offload_disk.cli import app
from offload_disk.server.app import Server
from offload_disk.server.previews import Previews
from tests.support.commands import STREAMED

KEY = "a-key-for-the-tests"
TINY = "--steps 2 --size 16"


@dataclass
class Served:
    server: Server
    url: str
    http: httpx2.Client
    client: openai.OpenAI

    @property
    def offload(self):
        return self.server.jobs.model.offload

    def generate(self, prompt="a fox", **extra):
        return pictures_of(self.client.images.generate(prompt=prompt, model="gpt-image-1", extra_body=extra))[0]

    def start(self, prompt="a fox", **fields):
        """As the page does. Returns the job's id at once."""
        return self.http.post("/jobs", json={"prompt": prompt, **fields}).raise_for_status().json()["id"]

    def jobs(self):
        return {job["id"]: job for job in self.http.get("/jobs").json()["jobs"]}

    def wait_for_all(self):
        until(lambda: all(job["status"] in ("completed", "failed") for job in self.jobs().values()))
        return self.jobs()


@contextmanager
def serving(line, key=None):
    servers, run, started = [], Server.run, threading.Event()
    words = shlex.split(f"serve {STREAMED} --port 0 {line} {f'--api-key {key}' if key else ''}")

    def note_and_run(server, sockets):
        servers.append((server, sockets[0].getsockname()))
        started.set()
        run(server, sockets)

    with ThreadPoolExecutor(1) as thread:
        with mock.patch.object(Server, "run", note_and_run):
            command = thread.submit(app, words, standalone_mode=False)
            command.add_done_callback(lambda _: started.set())
            started.wait()
        assert servers, command.result()
        [(server, (host, port))] = servers
        url = f"http://{host}:{port}"
        try:
            with (
                httpx2.Client(base_url=url, trust_env=False, timeout=200) as http,
                httpx2.Client(trust_env=False, timeout=200) as inner,
            ):
                client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=inner)
                yield Served(server, url, http, client)
        finally:
            server.should_exit = True
        assert command.result() is None


@contextmanager
def after_each_step(function):
    """Calls it on the generation's thread, before the server hears of the step."""
    grid = Previews.grid
    with mock.patch.object(Previews, "grid", lambda *arguments: (function(), grid(*arguments))[1]):
        yield


@contextmanager
def held(after=0):
    """Generations stand still once they have made so many steps in all, until the block ends."""
    free_steps, reached, released = threading.Semaphore(after), threading.Event(), threading.Event()

    def wait():
        if not free_steps.acquire(blocking=False):
            reached.set()
            released.wait()

    with after_each_step(wait):
        try:
            yield reached
        finally:
            released.set()


def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.03)
    return value


def pictures_of(answer):
    return [Image.open(io.BytesIO(base64.b64decode(each.b64_json))) for each in answer.data]
