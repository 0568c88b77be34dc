"""`offload-disk plan`: show where a model's weights would rest, without loading any."""

from offload_disk.cli.plan.command import plan

__all__ = ["plan"]
