"""Names a converted, staged or compressed copy by what it was made from, so that a later run finds it unread.

The name includes each checkpoint's ctime, because a tool can write a file and put its mtime back. But `chmod`, `chown`,
a rename and a new hard link change the ctime too. So if a copy's checkpoint differs in nothing else, the copy's content
is computed again and hashed. If it is the same, the copy's record notes the new state, and nothing is written.
"""

from collections.abc import Iterable

import xxhash

from offload_disk.store.extent import Extent, Memory
from offload_disk.store.names import Provenance


def provenance_of(extents: Iterable[Extent], recipe: str) -> Provenance | None:
    """Names these bytes, and what is done to them, without reading them. None if some are in no file."""
    digests = xxhash.xxh3_128(recipe.encode()), xxhash.xxh3_128(recipe.encode())
    identities: dict[object, tuple[object, object]] = {}
    for extent in extents:
        source = extent.source
        if isinstance(source, Memory):
            return None
        if source not in identities:
            source.check()
            # No device number: it changes between boots, and between the machines that mount one share.
            state = (*source.version[1:], source.file.change_time())
            identities[source] = (source.path.name, source.path.name) if source.spilled else (state, state[:-1])
        for digest, identity in zip(digests, identities[source], strict=True):
            digest.update(repr((identity, extent.offset, extent.dtype, extent.shape, extent.strides)).encode())
    return Provenance(*(digest.hexdigest() for digest in digests))
