"""Pure functions: module tree -> groups; groups + budgets -> placement; placement + speeds -> step time."""

import lazy_loader

# The exports are listed in `__init__.pyi`. Most import torch, so each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
