"""The routes that OpenAI's clients know."""

import asyncio
import base64
import time
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse

from offload_disk.recipes.interfaces import Medium
from offload_disk.server.errors import ApiError
from offload_disk.server.job import Job, Saved
from offload_disk.server.jobs import Jobs

Json = dict[str, Any]


def image_routes(jobs: Jobs, name: str) -> APIRouter:
    router = APIRouter(prefix="/v1")
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "offload-disk"}

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @router.get("/models/{_:path}")
    async def retrieve_model() -> Json:
        return model

    @router.post("/images/generations")
    async def generate(request: Request) -> Json:
        return await _images(await jobs.start(request, Medium.IMAGE), request)

    @router.post("/images/edits")
    async def edit(request: Request) -> Json:
        return await _images(await jobs.start(request, Medium.IMAGE, needs_image=True), request)

    return router


def video_routes(jobs: Jobs, name: str) -> APIRouter:
    router = APIRouter(prefix="/v1/videos")

    @router.post("")
    async def create(request: Request) -> Json:
        return _video(await jobs.start(request, Medium.VIDEO), name)

    @router.get("")
    async def list_videos(
        after: str | None = None, limit: Annotated[int, Query(ge=1)] = 20, order: Literal["asc", "desc"] = "desc"
    ) -> Json:
        ordered = list(jobs)[:: 1 if order == "asc" else -1]
        start = ordered.index(jobs.get(after)) + 1 if after else 0
        videos = [job for job in ordered[start:] if job.medium is Medium.VIDEO]
        data = [_video(job, name) for job in videos[:limit]]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(videos) > limit}

    @router.get("/{job_id}")
    async def retrieve(job_id: str) -> Json:
        return _video(jobs.get(job_id), name)

    @router.delete("/{job_id}")
    async def delete(job_id: str) -> Json:
        jobs.forget(jobs.get(job_id))
        return {"id": job_id, "object": "video.deleted", "deleted": True}

    @router.get("/{job_id}/content")
    async def content(job_id: str, variant: Literal["video"] = "video") -> FileResponse:
        job = jobs.get(job_id)
        if not job.saved:
            raise ApiError(404, f"There is no video: the job is {job.status}.", "not_found")
        return FileResponse(job.saved[0].checked_file())

    return router


async def _images(job: Job, request: Request) -> Json:
    # The body has been read, so the next message says that the client has gone.
    gone = asyncio.ensure_future(request.receive())
    gone.add_done_callback(lambda _: job.stop())
    try:
        await job.ended.wait()
    finally:
        gone.cancel()
    if job.error is not None:
        raise replace(job.error)  # a copy, since the traceback would keep the request in memory
    if job.fields.get("response_format") == "url":
        urls = (request.url_for("result", job_id=job.id, index=index) for index in range(len(job.saved)))
        data = [{"url": str(url)} for url in urls]
    else:
        data = [{"b64_json": await asyncio.to_thread(_in_base64, saved)} for saved in job.saved]
    return {
        "created": int(job.created_at),
        "data": data,
        "output_format": job.fields.get("output_format", "png"),
        "size": job.saved[0].metadata["Size"],
        "seed": job.fields["seed"],
        "warnings": job.warnings,
    }


def _in_base64(saved: Saved) -> str:
    return base64.b64encode(saved.checked_file().read_bytes()).decode()


def _video(job: Job, name: str) -> Json:
    made, progress = job.saved[0].metadata if job.saved else {}, job.progress
    seconds = int(made["Frames"]) / float(made["FPS"]) if "Frames" in made else job.fields.get("seconds")
    return {
        "id": job.id,
        "object": "video",
        "model": name,
        "status": job.status,
        "progress": 100 if job.saved else 99 * progress.step // max(progress.steps, 1),
        "created_at": int(job.created_at),
        "completed_at": job.ended_at and int(job.ended_at),
        "prompt": job.fields["prompt"],
        "size": made.get("Size") or ("{}x{}".format(*job.size) if job.size else "auto"),
        "seconds": f"{seconds:g}" if seconds else "auto",
        "error": job.error and {"code": job.error.code, "message": job.error.message},
        "seed": job.fields["seed"],
        "warnings": job.warnings,
    }
