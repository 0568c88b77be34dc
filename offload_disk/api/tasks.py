"""`Offload.submit` for the package's own code."""

from collections.abc import Mapping

from offload_disk.api.handle import Offload
from offload_disk.api.requests import Task
from offload_disk.api.submitting import Submitted


def submit_task(offload: Offload, task: Task, adapters: Mapping[str, float] | None) -> Submitted:
    """The task must begin by seeding torch's global generators."""
    return offload._submissions.submit(task, adapters, None)


def stop_tasks(offload: Offload) -> None:
    """Returns once nothing that was submitted is running."""
    offload._submissions.stop_all()
