"""Shortens a failure of Triton's compiler to the line that names the cause."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from offload_disk.errors import OffloadError

_STDERR = 2


@contextmanager
def compiler_errors_in_one_line() -> Iterator[None]:
    """For a card that it does not support, such as an RX 6000, the compiler raises only "PassManager::run failed".

    Its native code writes the cause to the standard error, among hundreds of lines of its intermediate code. So the
    process's standard error is held back during the block, and passed on if nothing is raised.
    """
    if sys.stderr is None:  # a program without a console, such as pythonw
        yield
        return
    with tempfile.TemporaryFile() as log, os.fdopen(os.dup(_STDERR), "wb") as original:
        os.dup2(log.fileno(), _STDERR)
        try:
            yield
        except Exception as error:
            log.seek(0)
            logged = re.search(r"error: (.+)", log.read().decode(errors="replace"))
            raise OffloadError(logged[1].strip() if logged else " ".join(str(error).split())) from error
        finally:
            os.dup2(original.fileno(), _STDERR)
        log.seek(0)
        original.write(log.read())
