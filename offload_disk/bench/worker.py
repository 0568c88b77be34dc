"""An object in a process of its own, so that its memory is its own and its crash harms nothing else."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

from offload_disk.errors import OffloadError

R = TypeVar("R")

_SAMPLE_SECONDS = 0.005
_GRACE_SECONDS = 1.0


class Worker(AbstractContextManager["Worker"]):
    """Holds `kind(*arguments)` in a new process, which sleeps between calls.

    With modules to `preload`, the process is a fork of a server that has imported them.
    """

    def __init__(self, name: str, kind: Callable[..., object], *arguments: Any, preload: Sequence[str] = ()) -> None:
        self.name = name
        context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
        if preload:
            context.set_forkserver_preload(list(preload))
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, dict(os.environ)), daemon=True)
        self._child.start()
        theirs.close()
        self.process = psutil.Process(self._child.pid)
        try:
            self.call(kind, *arguments)
        except BaseException:
            self.close()
            raise

    def call(
        self, function: Callable[..., R], *arguments: Any, seconds: float | None = None, watch: Callable | None = None
    ) -> R:
        """Returns `function(the object, *arguments)`, and calls `watch()` every 5 ms meanwhile.

        After a `TimeoutError` the worker must be closed.
        """
        try:
            self._pipe.send((function, arguments))
            while watch and not self._pipe.poll(_SAMPLE_SECONDS):
                watch()
            if not self._pipe.poll(seconds):
                raise TimeoutError
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError, psutil.NoSuchProcess):
            self._child.join()
            code = self._child.exitcode
            hint = " It may have run out of memory: try --small." if code == -9 else ""
            raise OffloadError(f"The process of {self.name} ended with exit code {code}.{hint}") from None
        if failure:
            raise OffloadError(f"{self.name} failed with {failure}")
        return result

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for descendant in self.process.children(recursive=True):
                descendant.kill()
        self._pipe.close()  # a worker that is not in the middle of a call sees this and leaves
        self._child.join(_GRACE_SECONDS)
        self._child.kill()
        self._child.join()

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    """The first call makes the object that the later ones are given."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    os.environ.update(environment)  # a fork has the server's, which is as old as the server
    os.dup2(2, 1)  # standard output is for the report alone
    sys.stdout = sys.stderr
    held = None
    while True:
        try:
            function, arguments = pipe.recv()
            if held is None:
                held = function(*arguments)
                pipe.send((None, None))
            else:
                pipe.send((function(held, *arguments), None))
        except (EOFError, ConnectionError):
            return
        except Exception as error:
            pipe.send((None, f"{type(error).__name__}: {error}"))
