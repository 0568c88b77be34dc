"""The application, and the server that runs it."""

import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from offload_disk.server.access import Access
from offload_disk.server.errors import ApiError
from offload_disk.server.jobs import Jobs
from offload_disk.server.openai_api import image_routes, video_routes
from offload_disk.server.page import page_routes

_SECONDS_FOR_LAST_ANSWERS = 5


class Server(uvicorn.Server):
    """`run` serves on the sockets that it is given, until Ctrl-C, SIGTERM or `should_exit`."""

    def __init__(self, jobs: Jobs, name: str, api_key: str | None) -> None:
        self.jobs = jobs
        app = FastAPI(openapi_url=None)  # the pages that describe the API would load scripts from the internet
        for routes in image_routes, video_routes, page_routes:
            app.include_router(routes(jobs, name))
        for kind in ApiError, HTTPException, RequestValidationError, ClientDisconnect, Exception:
            app.add_exception_handler(kind, _answer)
        config = uvicorn.Config(
            Access(app, api_key),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_SECONDS_FOR_LAST_ANSWERS,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this lets the caller close the model. A second signal ends the process at once."""
        self.should_exit = True
        signal.signal(sig, signal.SIG_DFL)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.jobs.close()  # uvicorn would wait for every generation
        await super().shutdown(sockets)


async def _answer(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException(status_code=status):
            return ApiError(status, error.detail, "not_found" if status == 404 else "invalid_request").response()
        case RequestValidationError():
            first = error.errors()[0]
            return ApiError(400, f"{first['loc'][-1]}: {first['msg']}.", param=first["loc"][-1]).response()
        case ClientDisconnect():
            return ApiError(400, "The request was cut short.", "invalid_request").response()
    return ApiError(500, f"The server failed with {type(error).__name__}. Its terminal has more.", "failed").response()
