from tests.support.commands import checkpoints, workplace  # noqa: F401
