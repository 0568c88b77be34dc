"""Move bytes between files and tensors, in the background and past the page cache.

`__all__` is the public part. The other names are for the rest of the package, and may change.
"""

import lazy_loader

# The exports are listed in `__init__.pyi`. Most import torch, so each is imported at its first use.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["Engine", "File", "Ticket", "open_engine", "page_locked_empty"]
