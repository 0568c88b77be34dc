"""The names of spill files."""

import re
from typing import NamedTuple

SUFFIX = ".offload.safetensors"
SPILL_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}" + re.escape(SUFFIX))


class Provenance(NamedTuple):
    """What a copy of a checkpoint is named and found by."""

    digest: str  # of the source files' identities, the extents in them, and what is done to those
    without_ctime: str
