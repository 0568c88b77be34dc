"""One progress bar for the steps of several calls of a pipeline, in place of a bar for each."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

from offload_disk.integrations.internals import internals_of
from offload_disk.integrations.pipelines import is_pipeline


class Progress:
    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._bar: tqdm | None = None  # until the first loop begins
        self._totals: list[int] = []

    def loop(
        self, config: Mapping[str, Any], iterable: Iterable[Any] | None = None, total: int | None = None, **style: Any
    ) -> tqdm:
        """What a pipeline gets for a loop of its own. Calls that have not begun are taken to be as long as this one."""
        self._totals.append(total or (len(iterable) if isinstance(iterable, Sized) else 0))
        steps = sum(self._totals) + max(self._calls - len(self._totals), 0) * self._totals[-1]
        if self._bar is None:
            self._bar = tqdm(**{"unit": "step", **config, "total": steps})
        self._bar.total = steps
        return _Loop(iterable, self._bar)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Loop(tqdm):
    """Shows nothing, and counts its steps on another bar."""

    def __init__(self, iterable: Iterable[Any] | None, shown: tqdm) -> None:
        super().__init__(iterable, disable=True)
        self._shown = shown

    def __iter__(self) -> Iterator[Any]:
        for item in self.iterable:
            yield item
            self._shown.update()

    def update(self, n: float | None = 1) -> None:
        self._shown.update(n)


@contextmanager
def one_bar(pipe: Any, calls: int) -> Iterator[None]:
    """It follows `set_progress_bar_config`. A `progress_bar` that is the user's own stays."""
    with internals_of("diffusers"):
        blocks = list(_blocks_in(pipe._blocks)) if hasattr(type(pipe), "blocks") and is_pipeline(pipe) else []
    owners = [vars(owner) for owner in (pipe, *blocks) if _has_the_usual_bar(owner)]
    with closing(Progress(calls)) as progress:
        try:
            for owner in owners:
                owner["progress_bar"] = partial(progress.loop, owner.get("_progress_bar_config", {}))
            yield
        finally:
            for owner in owners:
                owner.pop("progress_bar", None)


def _has_the_usual_bar(owner: Any) -> bool:
    return getattr(getattr(owner, "progress_bar", None), "__module__", "").startswith("diffusers.")


def _blocks_in(block: Any) -> Iterator[Any]:
    yield block
    for inner in block.sub_blocks.values():
        yield from _blocks_in(inner)
