import pytest

from tests.support.pairs import SETUPS, Pair


@pytest.fixture
def make_pair(tmp_path):
    """Makes pairs in a named setup, and closes them afterwards."""
    pairs = []

    def make(setup, *args, **options):
        pairs.append(Pair(tmp_path, SETUPS[setup], *args, **options))
        return pairs[-1]

    yield make
    for pair in pairs:
        pair.offload.close()


@pytest.fixture(
    params=["checkpoint-block", "persisted", "ram"]
    + [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("memory-leaf", "checkpoint-ram")]
)
def setup(request):
    return request.param


@pytest.fixture(params=["checkpoint-block", "memory-leaf"])
def disk_setup(request):
    return request.param


@pytest.fixture
def pair(make_pair, setup):
    return make_pair(setup)


@pytest.fixture
def disk_pair(make_pair, disk_setup):
    return make_pair(disk_setup)
