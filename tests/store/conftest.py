import pytest

from offload_disk.errors import Fallbacks
from offload_disk.io import open_engine
from offload_disk.io.platform import mappings
from offload_disk.store import Store


@pytest.fixture(scope="module")
def engine():
    with open_engine() as engine:
        yield engine


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "spill"


@pytest.fixture
def new_store(folder, engine):
    stores = []

    def new_store(model="model"):
        stores.append(Store(folder, model, engine, Fallbacks()))
        return stores[-1]

    yield new_store
    for store in stores:
        store.close()


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def without_proc(monkeypatch, tmp_path):
    """As on macOS: no page tables, no list of mapped files, and no C extension to map with."""
    monkeypatch.setattr(mappings, "PROC", tmp_path / "no proc")
    monkeypatch.delattr("psutil.Process.memory_maps")
    monkeypatch.setattr("offload_disk.store.mapping.map_guarded", lambda *arguments: None)
