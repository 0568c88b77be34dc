"""`offload-disk serve`: keep a model loaded, behind a page and OpenAI's API."""

import ipaddress
import os
import re
import socket
import sys
import warnings
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from offload_disk.cli import options
from offload_disk.cli.options import GenerationFlags, Model, ModelFlags, OffloadFlags, OutputFlags, with_flag_groups
from offload_disk.cli.request import read_request
from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning
from offload_disk.generation.request import Request
from offload_disk.recipes.paths import expanded

if TYPE_CHECKING:
    from offload_disk.generation.model import LoadedModel
    from offload_disk.server.job import Job

_server = options.heading("Server")
_SHORTEST_KEY = 16
_SECONDS = {"s": 1, "m": 60, "h": 3600}


@with_flag_groups
def serve(
    model: Model,
    *,
    host: Annotated[str, _server("Where to listen. Other machines need --api-key.", "ADDRESS")] = "127.0.0.1",
    port: Annotated[int, _server("0 takes a free one.", "N", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, _server("Every request must have it.", "KEY", envvar="OFFLOAD_DISK_API_KEY")] = None,
    idle_release: Annotated[str | None, _server("Free the weights' memory when idle: 90s, 10m or 1h.", "TIME")] = None,
    output: Annotated[Path, _server("Where every result is saved.", "FOLDER", "--output", "-o")] = Path("outputs"),
    fps: Annotated[int | None, _server("Frames per second. Default: the pipeline's, else 16.", "N", min=1)] = None,
    generation: GenerationFlags,
    loading: ModelFlags,
    offloading: OffloadFlags,
) -> None:
    """Keep a model loaded, behind a page and OpenAI's API.

    The flags for generation are the defaults of each request.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise OffloadError('The server needs the serve extra. In the project\'s folder, run: pip install ".[serve]"')
    request = read_request(model, generation, OutputFlags(fps=fps), loading, assume_prompt=True)
    if len(request.jobs(takes_one_image=False)) > 1:
        raise ArgumentError("The flags are the defaults of each request, so give one value of each.")
    idle_seconds, folder = _parse_time(idle_release), expanded(output)
    with _listen(host, port, api_key) as listener:  # first, so that a port in use is refused before the download
        from offload_disk.generation.outputs import make_folder
        from offload_disk.server.app import Server
        from offload_disk.server.jobs import Jobs, Options

        make_folder(folder)
        with closing(_load(request, offloading)) as loaded:
            jobs = Jobs(loaded, Options(folder, generation.seed in (None, "random"), idle_seconds, _report))
            name = os.path.basename(os.path.abspath(expanded(model))) if expanded(model).exists() else model
            server, url = Server(jobs, name, api_key), _url_of(listener)
            print(f"{jobs.weights}\nThe page is at {url}, and the API at {url}/v1. Ctrl-C ends it.", flush=True)
            server.run([listener])
    print("Stopped.")


def _parse_time(text: str | None) -> float | None:
    if text is None:
        return None
    if (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([smh])", text.strip())) is None:
        raise ArgumentError(f"--idle-release {text}: write a time such as 90s, 10m or 1h.")
    return float(match[1]) * _SECONDS[match[2]]


def _listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not re.fullmatch(rf"[!-~]{{{_SHORTEST_KEY},}}", api_key):
        raise ArgumentError(f"--api-key needs at least {_SHORTEST_KEY} ASCII characters, and no space.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 if there are both
        if api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise ArgumentError(f"--host {host} lets other machines in, so it needs --api-key or OFFLOAD_DISK_API_KEY.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OffloadError(f"Cannot listen on {host}, port {port}: {error}. See --host and --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else host
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _load(request: Request, offloading: OffloadFlags) -> "LoadedModel":
    from offload_disk.cli.checks import checked_offload_options, checked_recipe
    from offload_disk.cli.notices import without_loading_bars
    from offload_disk.generation.model import LoadedModel
    from offload_disk.generation.settings import Settings

    offload_options = checked_offload_options(offloading, offloading.device)
    with without_loading_bars():
        model = LoadedModel(checked_recipe(request, offload_options), request, offload_options)
    model.pipe.set_progress_bar_config(disable=True)
    try:  # not an error, since the model may need an image that each request will bring
        model.prepare(Settings(prompt="a picture" if "prompt" in model.defaults() else None), lambda message: None)
    except OffloadError as error:
        warnings.warn(f"A request with only a prompt will be refused. {error}", OffloadWarning, stacklevel=1)
    return model


def _report(job: "Job") -> None:
    for saved in job.saved:
        print(f"Saved {saved.file}", flush=True)
    if job.error is not None and job.error.code == "failed":
        print(f"error: {job.error.message}", file=sys.stderr)
