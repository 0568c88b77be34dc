"""The `offload-disk` command."""
