import sys
import weakref

import pytest

from tests.support.routes import ROUTES, Case, on_route


@pytest.fixture(params=ROUTES)
def route(request):
    if request.param == "mapped" and sys.platform != "linux":
        pytest.skip("only Linux says what is in the page cache")
    with on_route(request.param):
        yield request.param


@pytest.fixture
def make_case(route, tmp_path):
    """Cases on the test's route. Those that are still offloaded at the end are closed."""
    cases = weakref.WeakSet()

    def make(source="checkpoint", folder=tmp_path, **options):
        cases.add(case := Case(route, folder, source, **options))
        return case

    yield make
    for case in list(cases):
        if case.offload:
            case.offload.close()
