"""What every request passes first: who sends it, from which page, and how large it is."""

import base64
import re
import secrets
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offload_disk.server import limits
from offload_disk.server.errors import ApiError

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"private, no-cache"),
]


class Access:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, received = Headers(scope=scope), 0
        most = limits.FORM_BYTES if is_multipart(headers) else limits.JSON_BYTES

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_length(received, most)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        try:
            _check_site(headers, scope["path"])
            self._check_sender(headers)
            _check_length(int(headers.get("content-length", 0)), most)
        except ApiError as error:
            return await error.response()(scope, receive, send_with_headers)
        await self._app(scope, receive_within_limit, send_with_headers)

    def _check_sender(self, headers: Headers) -> None:
        if self._api_key is None:
            # Another site can point its own name at 127.0.0.1, and the browser then takes this server for that site.
            if not _LOOPBACK_HOST.fullmatch(headers.get("host", "")):
                raise ApiError(403, "Without --api-key this server answers only as localhost.", "forbidden_host")
        elif not secrets.compare_digest(_key_in(headers), self._api_key.encode()):
            message = "Send the API key as a bearer token. In a browser it is the password, with any user name."
            raise ApiError(401, message, "invalid_api_key")


def is_multipart(headers: Headers) -> bool:
    return headers.get("content-type", "").startswith("multipart/form-data")


def _check_site(headers: Headers, path: str) -> None:
    """Browsers say where a request comes from. Another site may only link to the page."""
    origin, host = headers.get("origin"), headers.get("host")
    is_link = path == "/" and headers.get("sec-fetch-dest") == "document"
    is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
    if is_foreign or origin not in (None, f"http://{host}", f"https://{host}"):
        raise ApiError(403, "Requests from other sites' pages are refused.", "forbidden_origin")


def _key_in(headers: Headers) -> bytes:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""


def _check_length(nbytes: int, most: int) -> None:
    if nbytes > most:
        raise ApiError(413, f"The request is larger than the limit of {most >> 20} MiB.", "request_too_large")
