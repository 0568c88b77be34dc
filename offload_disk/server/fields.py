"""The fields of a request, from JSON or from a form. No field names a file, an address or a model to load."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.datastructures import FormData, UploadFile

from offload_disk.server import limits
from offload_disk.server.access import is_multipart
from offload_disk.server.errors import ApiError

# OpenAI's hints, which mean nothing to these models. Some clients always name `gpt-image-1`.
_IGNORED = {"model", "user", "safety_identifier", "quality", "style", "background", "moderation"}
_IGNORED |= {"input_fidelity", "output_compression", "partial_images"}
_IMAGES = ("image", "images", "input_reference")
_FIELD_OF = {
    "--prompt or --prompts": "prompt",
    "--negative-prompt": "negative_prompt",
    "--steps": "num_inference_steps",
    "--guidance": "guidance_scale",
    "--frames": "num_frames",
    "--count": "n",
    **{f"--{name}": name for name in ("prompt", "size", "fps", "seed", "image", "mask")},
}
_FLAG = re.compile(rf"(?<!\S)({'|'.join(_FIELD_OF)})(?![\w-])")


class Fields(BaseModel):
    """None leaves a value to the server's flags."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt: str | None = None
    negative_prompt: str | None = None
    size: Annotated[str | None, Field(pattern=r"^(auto|[0-9]{1,9}x[0-9]{1,9})$")] = None
    n: Annotated[int | None, Field(ge=1, le=limits.COUNT)] = None
    seed: Annotated[int | None, Field(ge=-1, lt=2**64)] = None  # -1 draws one
    num_inference_steps: Annotated[int | None, Field(ge=1, le=limits.STEPS)] = None
    guidance_scale: float | None = None
    strength: Annotated[float | None, Field(gt=0, le=1)] = None
    lora_scales: list[float] | None = None
    num_frames: Annotated[int | None, Field(ge=1, le=limits.FRAMES.most)] = None
    fps: Annotated[int | None, Field(ge=1, le=limits.FRAME_RATE)] = None
    seconds: Annotated[float | None, Field(gt=0, le=limits.FRAMES.most)] = None
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] | None = None
    stream: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_hints(cls, values: Any) -> Any:
        return {key: values[key] for key in values.keys() - _IGNORED} if isinstance(values, dict) else values

    @property
    def width_and_height(self) -> tuple[int, int] | None:
        width, _, height = (self.size or "").partition("x")
        return (int(width), int(height)) if height else None


class Body(NamedTuple):
    fields: Fields
    images: list[UploadFile]
    mask: UploadFile | None


@asynccontextmanager
async def read_body(request: Request) -> AsyncIterator[Body]:
    """The uploads are open until the block ends."""
    try:
        if is_multipart(request.headers):
            form = await request.form(max_files=limits.UPLOADS, max_fields=limits.FIELDS)
            body = _from_form(form)
        else:
            body = Body(Fields.model_validate_json(await request.body()), [], None)
        if body.fields.stream:
            raise ApiError(400, "Partial images are not streamed. Leave out stream.", param="stream")
        yield body
    except ValidationError as error:
        raise _explained(error) from None
    finally:
        await request.close()


def in_field_names(message: str) -> str:
    """`generation` names settings by their flags."""
    return _FLAG.sub(lambda match: _FIELD_OF[match[1]], message)


def _from_form(form: FormData) -> Body:
    values: dict[str, Any] = {}
    images, mask = [], None
    for key, value in form.multi_items():
        name = key.partition("[")[0]
        if isinstance(value, UploadFile) and name in _IMAGES:
            images.append(value)
        elif isinstance(value, UploadFile) and name == "mask" and mask is None:
            mask = value
        elif name == "lora_scales":
            values.setdefault(name, []).append(value)
        elif value or name == "negative_prompt":  # which may be empty in place of the default
            values[name] = value.replace("\r\n", "\n") if isinstance(value, str) else value  # as it was typed
    return Body(Fields.model_validate(values), images, mask)


def _explained(error: ValidationError) -> ApiError:
    first = error.errors()[0]
    name = str(first["loc"][0])[:100] if first["loc"] else None
    if name is None:
        return ApiError(400, f"Send a JSON object or a multipart form. {first['msg']}.")
    if name in (*_IMAGES, "mask"):
        message = f"Upload {name} as a file in a multipart form, with at most one mask. No path or address is opened."
    elif first["type"] == "extra_forbidden":
        known = ", ".join(Fields.model_fields)
        return ApiError(400, f"There is no field {name!r}. There are: {known}.", "unknown_parameter", name)
    elif name == "size":
        message = "size: write WIDTHxHEIGHT in pixels, such as 832x480, or auto."
    else:
        message = f"{name}: {first['msg']}."
    return ApiError(400, message, param=name)
