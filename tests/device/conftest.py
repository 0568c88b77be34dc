import gc

import pytest

from tests.support.rigs import rig_on


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def rig(request, tmp_path):
    with rig_on(request.param, tmp_path / "spill") as rig:
        yield rig


@pytest.fixture
def simulated(tmp_path):
    """For tests that read the simulator's log, or change its capacity."""
    with rig_on("simulated", tmp_path / "spill") as rig:
        yield rig


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """These tests collect garbage before they count bytes, which is slow if it walks all that the imports made."""
    gc.freeze()
    yield
    gc.unfreeze()
