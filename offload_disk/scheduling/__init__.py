"""Does more with one read of the weights: requests and guidance passes share it, and kept results make it needless.

One rule covers all of it: guess freely, and verify before use. A wrong guess costs time, and never changes a bit.
"""

from offload_disk.scheduling.batch_size import Together
from offload_disk.scheduling.model import Savings
from offload_disk.scheduling.requests import Request, RequestQueue
from offload_disk.scheduling.routing import Router
from offload_disk.scheduling.serving import serve_next

__all__ = ["Request", "RequestQueue", "Router", "Savings", "Together", "serve_next"]
