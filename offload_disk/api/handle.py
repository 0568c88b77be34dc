"""The handle of an offloaded model or pipeline."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from offload_disk.api import requests
from offload_disk.api.stats import Stats, stats_of
from offload_disk.api.submitting import OnStep, Submissions, Submitted
from offload_disk.errors import ArgumentError, OffloadError
from offload_disk.integrations.pipelines import is_pipeline, models_of
from offload_disk.plan import Plan, modules_by_path
from offload_disk.runtime import OffloadedModel, Session, lock_all
from offload_disk.runtime.model import access

_ATTRIBUTE = "_offload_disk_handle"


class UnknownWeightError(ArgumentError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


class Offload:
    """Made by `enable_group_offload`, and kept alive by its model or pipeline."""

    def __init__(self, target: Any, session: Session) -> None:
        self._target = target
        self._last_session = session
        self._closed = self._closing = False
        self._submissions = Submissions(target)

    @property
    def plan(self) -> Plan:
        """Each group's size and tier, the slots and the bytes per step. Prints as a table."""
        return self._session.current_plan()

    def stats(self) -> Stats:
        """What has been read, written and held so far, and which slow paths are in use."""
        return stats_of(self._sessions())

    def run_many(
        self,
        calls: Iterable[Mapping[str, Any]],
        together: int | Literal["auto"] = "auto",
        *,
        on_done: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """Call the pipeline or model once with each dict of keywords, sharing reads. Returns the results in order.

        Args:
            calls: Each gives the bits that it gives in a loop over them.
            together: How many share a read. "auto": as many as help and fit.
            on_done: Gets a call's index and its result or exception as soon as it has ended. With it a failed call's
                exception takes its place in the list. Without it `CallsFailedError` is raised after the last call.
        """
        self._require_open()
        return requests.run_many(self._target, calls, together, on_done)

    def submit(
        self, call: Mapping[str, Any], *, adapters: Mapping[str, float] | None = None, on_step: OnStep | None = None
    ) -> Submitted:
        """Queue a call of the pipeline, from any thread. It joins the running ones at their next step.

        Args:
            call: The pipeline's keywords.
            adapters: The scale of each adapter that is on for this call. Unset: as they are set on the pipeline.
            on_step: After each step it is shown the number of finished steps, and a copy of the latents.

        Returns:
            A `concurrent.futures.Future`, whose `stop()` also ends a call that is running.
        """
        requests.check_call(call, "The call")
        self._require_open()
        if self._closing:
            raise OffloadError("This offload is being closed.")
        return self._submissions.submit(call, adapters, on_step)

    @property
    def together(self) -> int | Literal["auto"]:
        """How many submitted calls share a read. A new value applies once those that are running have ended."""
        return self._submissions.together

    @together.setter
    def together(self, value: int | Literal["auto"]) -> None:
        requests.check_together(value)
        self._submissions.together = value

    def get(self, name: str) -> torch.Tensor:
        """A CPU copy of the weight with this `state_dict` key. In a pipeline, the component's name leads."""
        self._require_open()
        return access.read(self._find(name))

    def set(self, name: str, tensor: torch.Tensor) -> None:
        """Replace one weight's values."""
        self.update({name: tensor})

    def update(self, mapping: Mapping[str, torch.Tensor]) -> None:
        """Replace several weights' values, all or none, with one file and one sync for each component."""
        if not isinstance(mapping, Mapping):
            raise ArgumentError(f"update() takes a mapping of names to tensors, not {type(mapping).__name__}.")
        self._require_open()
        with lock_all(session.lock for session in self._sessions()):
            changes = [(self._find(name), tensor) for name, tensor in mapping.items()]
            for name, (weight, tensor) in zip(mapping, changes, strict=True):
                _check_replacement(name, weight, tensor)
            access.write(changes)

    def release(self) -> None:
        """Park an idle model: give back its residents and slots. The next call refills them."""
        for session in self._sessions():
            with lock_all([session.lock]):  # for which submitted calls make way
                session.release()

    def close(self, restore: bool = False) -> None:
        """Free threads, files and buffers. The model is unusable afterwards, unless `restore` gives it CPU weights."""
        try:
            self._closing = True
            self._submissions.stop_all()
            self._close(restore)
        finally:
            self._closing = False

    def _close(self, restore: bool) -> None:
        models = self._models()
        if is_pipeline(self._target):  # a component that another pipeline uses stays with that one
            models = {name: m for name, m in models.items() if not set(m.pipelines) - {self}}
        for session in self._sessions():
            closing = [m for m in dict.fromkeys(models.values()) if m.session is session]
            if closing:
                session.remove(closing, restore)
        for model in self._models().values():
            model.pipelines.discard(self)
        self._closed = True

    def __repr__(self) -> str:
        return f"<Offload of {type(self._target).__name__}{', closed' if self._closed else ''}>"

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of a pipeline has plain weights, and so no handle

    @property
    def _session(self) -> Session:
        return self._sessions()[0]

    def _models(self) -> dict[str, OffloadedModel]:
        return {} if self._closed else _open_models(self._target)

    def _sessions(self) -> list[Session]:
        sessions = list(dict.fromkeys(model.session for model in self._models().values()))
        self._last_session = sessions[0] if sessions else self._last_session
        return sessions or [self._last_session]

    def _require_open(self) -> None:
        if not self._models():
            raise OffloadError("This offload has been closed.")

    def _find(self, name: str) -> torch.Tensor:
        models = {f"{prefix}." if prefix else "": model for prefix, model in models_of(self._target).items()}
        for prefix, model in models.items():
            if isinstance(name, str) and name.startswith(prefix):
                path, _, key = name.removeprefix(prefix).rpartition(".")
                try:
                    owner = model.get_submodule(path)
                except AttributeError:
                    continue
                if (weight := owner._parameters.get(key, owner._buffers.get(key))) is not None:
                    return weight
        known = [
            prefix + f"{path}.{key}".lstrip(".")
            for prefix, model in models.items()
            for path, module in modules_by_path(model).items()
            for key, weight in (module._parameters | module._buffers).items()
            if weight is not None
        ]
        nearest = [key for key in known if key.endswith(f".{name}")] or difflib.get_close_matches(
            str(name), known, 1, 0
        )
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise UnknownWeightError(f"There is no weight named {name!r}.{hint}")


def _check_replacement(name: str, weight: torch.Tensor, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
        raise ArgumentError(f"The new value of {name} must be a dense tensor that has data.")
    if tensor.shape != weight.shape:
        raise ArgumentError(f"{name} has the shape {tuple(weight.shape)}, not {tuple(tensor.shape)}.")
    if tensor.dtype != weight.dtype:
        raise ArgumentError(f"{name} has the dtype {weight.dtype}, not {tensor.dtype}. Cast the new value first.")


def _open_models(target: Any) -> dict[str, OffloadedModel]:
    found = {name: OffloadedModel.of(model) for name, model in models_of(target).items()}
    return {name: model for name, model in found.items() if model and not model.closed}


def offload_of(target: Any) -> Offload | None:
    """The handle of an offloaded model or pipeline, or None. A pipeline's model gives the pipeline's handle."""
    models = list(_open_models(target).values())
    if not models:
        return None
    first = models[0]
    if is_pipeline(target):
        handle: Offload | None = vars(target).get(_ATTRIBUTE)
        if handle is None or handle._closed or handle._target is not target:
            handle = vars(target)[_ATTRIBUTE] = Offload(target, first.session)
        return handle
    handle = first.handle or next(iter(first.pipelines), None)
    if handle is None:
        handle = first.handle = Offload(first.component.module, first.session)
    return handle
