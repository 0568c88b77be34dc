"""Errors in the shape that OpenAI's clients read."""

from dataclasses import dataclass

from fastapi.responses import JSONResponse


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str = "invalid_value"
    param: str | None = None  # the field that is wrong

    def response(self) -> JSONResponse:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        body = {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
        # Unless they are told otherwise, the clients repeat a failed generation twice.
        headers = {"Retry-After": "5"} if self.status in (429, 503) else {"X-Should-Retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = 'Basic realm="offload-disk", charset="UTF-8"'
        return JSONResponse(body, self.status, headers)
