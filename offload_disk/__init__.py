"""Group offloading for diffusers: the same bits as the plain model, streamed from disk while it computes."""

import lazy_loader

# The runtime imports torch's compiler, which `offload_disk.io` and most commands can do without.
# The exports are listed in `__init__.pyi`, and imported at their first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
