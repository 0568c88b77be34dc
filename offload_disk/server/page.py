"""The routes behind the page in `static/`, and the results."""

import asyncio
import time
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from offload_disk.server.errors import ApiError
from offload_disk.server.job import Job
from offload_disk.server.jobs import Jobs

# With their types, which Windows would take from its registry.
_STATIC = {"index.html": "text/html", "page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_FIELD_OF = {"steps": "num_inference_steps", "guidance": "guidance_scale", "frames": "num_frames", "count": "n"}


def page_routes(jobs: Jobs, name: str) -> APIRouter:
    router = APIRouter()

    @router.get("/form")
    async def form() -> dict[str, Any]:
        defaults = {_FIELD_OF.get(key, key): value for key, value in jobs.preparer.defaults.items()}
        loras = [Path(lora.file.name).stem for lora in jobs.model.recipe.loras]
        return {"model": name, "defaults": _with_seed_as_text(defaults), "loras": loras}

    @router.get("/jobs")
    async def list_jobs(since: float = 0) -> dict[str, Any]:
        """Those that had not ended by `since`, which is the `now` of an earlier answer."""
        shown = [_shown(job) for job in jobs if job.ended_at is None or job.ended_at >= since]
        return {"now": time.time(), "weights": jobs.weights, "jobs": shown}

    @router.post("/jobs")
    async def start(request: Request) -> dict[str, Any]:
        return _shown(await jobs.start(request))

    @router.post("/jobs/{job_id}/stop", status_code=204)
    async def stop(job_id: str) -> None:
        jobs.get(job_id).stop()

    @router.get("/jobs/{job_id}/preview")
    async def preview(job_id: str) -> Response:
        if (grid := jobs.get(job_id).progress.grid) is None:
            return Response(status_code=204)
        return Response(await asyncio.to_thread(jobs.previews.png, grid), media_type="image/png")

    @router.get("/jobs/{job_id}/results/{index}")
    async def result(job_id: str, index: int) -> FileResponse:
        saved = jobs.get(job_id).saved
        if index not in range(len(saved)):
            raise ApiError(404, "The job has no such result.", "not_found")
        file = saved[index].checked_file()
        return FileResponse(file, filename=file.name, content_disposition_type="inline")

    @router.get("/")
    @router.get("/{file}")
    async def static(file: str = "index.html") -> FileResponse:
        if file not in _STATIC:
            raise ApiError(404, "Not Found", "not_found")
        return FileResponse(Path(__file__).with_name("static") / file, media_type=_STATIC[file])

    return router


def _shown(job: Job) -> dict[str, Any]:
    progress = job.progress
    return {
        "id": job.id,
        "status": job.status,
        "medium": job.medium.name.lower(),
        "fields": _with_seed_as_text(job.fields),
        "inputs": job.input_names,
        "step": progress.step,
        "steps": progress.steps,
        "seconds_left": progress.seconds_left,
        "has_preview": progress.grid is not None,
        "seconds": job.ended_at and job.ended_at - job.created_at,
        "results": [{"name": saved.file.name, "size": saved.metadata.get("Size")} for saved in job.saved],
        "error": job.error and {"code": job.error.code, "message": job.error.message},
        "warnings": job.warnings,
    }


def _with_seed_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """JavaScript would round a large one."""
    return fields | {"seed": "" if fields["seed"] is None else str(fields["seed"])}
