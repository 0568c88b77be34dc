"""`offload-disk run`: generate with a pipeline that is streamed from disk."""

from offload_disk.cli.run.command import run

__all__ = ["run"]
