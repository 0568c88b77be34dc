"""A hub on the loopback interface that serves local folders to the real client."""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

httpx = getattr(_http, "httpx2", None) or _http.httpx  # whichever this release is built on

STALL = "stall"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches = {}  # commits, by repository and branch
        self.commits = {}  # folders, by repository and commit
        # Given a request's method and path, the status to fail it with, or STALL, or None to serve it.
        self.fault: Callable[[str, str], int | str | None] = lambda method, path: None
        self.downloads = []
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def add(self, name, folder, branch="main"):
        """Make a commit with the folder's files, and move the branch to it."""
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.branches[name, branch], self.commits[name, commit] = commit, folder.resolve()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        fault = hub.fault(self.command, path)
        if fault == STALL:
            hub.stalled.set()
            return hub.closing.wait()
        if fault:
            return self._send(fault)
        match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        if not (match := match or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return self._send(404)
        name, revision, file = match.groups()
        commit = hub.branches.get((name, revision or "main"), revision)
        if (folder := hub.commits.get((name, commit))) is None:
            exists = any(name == other for other, _ in hub.commits)
            return self._send(404, {"X-Error-Code": "RevisionNotFound" if exists else "RepoNotFound"})
        if not file:
            files = [{"rfilename": each.relative_to(folder).as_posix()} for each in folder.rglob("*") if each.is_file()]
            return self._send(200, {}, json.dumps({"id": name, "sha": commit, "siblings": files}).encode())
        if not (folder / file).is_file():
            return self._send(404, {"X-Error-Code": "EntryNotFound"})
        content = (folder / file).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            return self._send(206, {}, content[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(f"{name}/{file}")
        return self._send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_HEAD = do_GET

    def _send(self, status, headers=None, content=b""):
        with suppress(ConnectionError):  # the client may have been interrupted
            self.send_response(status)
            for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def local_hub(cache):
    """Every request of the hub's client goes to this server, whatever address it names."""
    hub = Hub()

    class Loopback(httpx.HTTPTransport):
        def handle_request(self, request):
            url = request.url.copy_with(scheme="http", host="127.0.0.1", port=hub.server_port)
            rerouted = httpx.Request(request.method, url, headers=request.headers, extensions=request.extensions)
            return super().handle_request(rerouted)

    hooks = {"request": [_http.hf_request_event_hook]}  # which refuses every request in offline mode
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=Loopback(), event_hooks=hooks, timeout=None, trust_env=False)
    )
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
            patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
            patch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", f"{cache}-assets")
            yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
        hub.closing.set()
        hub.shutdown()
        hub.server_close()
