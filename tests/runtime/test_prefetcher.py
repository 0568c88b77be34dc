"""The prefetcher on the real host transport, driven without a model."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offload_disk.alignment import BLOCK
from offload_disk.errors import Fallbacks
from offload_disk.io import open_engine
from offload_disk.plan import Tier
from offload_disk.runtime.counters import Counters
from offload_disk.runtime.lock import SessionLock
from offload_disk.runtime.transfer.group import TransferGroup
from offload_disk.runtime.transfer.host import HostTransport
from offload_disk.runtime.transfer.prefetcher import Prefetcher
from offload_disk.runtime.transfer.ring import Ring
from offload_disk.store import Extent, Store
from offload_disk.store.group_layout import GroupLayout

pytestmark = pytest.mark.filterwarnings("ignore:No slot was free")
properties = settings(max_examples=40, deadline=None, derandomize=True, database=None)
PAGES = (1, 3, 1, 2, 3, 3, 1, 2)
SLOT = 3 * BLOCK
keys = st.integers(0, len(PAGES) - 1)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """Gives a prefetcher for groups whose every byte is their key."""
    with open_engine() as engine:
        store = Store(tmp_path_factory.mktemp("spill"), "groups", engine, Fallbacks())
        tensors = {str(key): torch.full((pages * BLOCK,), key, dtype=torch.uint8) for key, pages in enumerate(PAGES)}
        extents = store.spill({name: Extent.of(tensor) for name, tensor in tensors.items()})

        def make(slots=2, residents=()):
            prefetcher = Prefetcher(transport := HostTransport(engine, Counters(), Fallbacks()), SessionLock())
            for key, extent in enumerate(extents.values()):
                prefetcher.groups[key] = TransferGroup(
                    str(key), GroupLayout([extent]), Tier.HOST if key in residents else Tier.DISK
                )
            transport.ring, transport.groups = Ring(slots, SLOT, 0), set(prefetcher.groups.values())
            return prefetcher

        yield make


def use(prefetcher, key):
    fill, views = prefetcher.acquire(key, prefetcher.groups[key])
    assert (views.tensors[0] == key).all()
    prefetcher.release(fill)


def assert_no_slot_is_lost(prefetcher):
    prefetcher.stop()
    ring = prefetcher.transport.ring
    ring.collect()
    assert all(ring.take(SLOT) is not None for _ in range(ring.shape[0]))


@properties
@given(st.integers(1, 3), st.sets(keys, max_size=3), st.lists(keys, max_size=60))
def test_any_order_gives_the_right_bytes_within_the_slots(make, slots, residents, order):
    prefetcher = make(slots, residents)
    for key in order:
        use(prefetcher, key)
    assert not prefetcher.transport.fallbacks.messages
    assert prefetcher.transport.counters.host.peak <= slots * SLOT + sum(PAGES[key] * BLOCK for key in residents)
    assert_no_slot_is_lost(prefetcher)


@properties
@given(st.sets(keys, max_size=3), st.permutations(range(len(PAGES))), st.integers(1, len(PAGES)))
def test_an_order_that_repeats_misses_nothing_and_reads_each_group_once_at_most(make, residents, order, length):
    prefetcher, order = make(residents=residents), order[:length]
    counters = prefetcher.transport.counters
    for key in order * 2:
        use(prefetcher, key)
    misses, read = counters.prefetch_misses, counters.bytes_read
    for key in order * 3:
        use(prefetcher, key)
    assert counters.prefetch_misses == misses
    assert counters.bytes_read - read <= 3 * sum(PAGES[key] * BLOCK for key in order if key not in residents)


@properties
@given(
    st.sets(keys, max_size=3),
    st.lists(
        st.tuples(st.sampled_from(["use"] * 4 + ["enter", "leave", "keep", "let go", "reset"]), keys), min_size=20
    ),
)
def test_what_is_bound_or_kept_is_never_overwritten(make, residents, actions):
    prefetcher, bound, kept = make(residents=residents), [], []
    for action, key in actions:
        if action == "use":
            use(prefetcher, key)
        elif action in ("enter", "keep"):
            fill, views = prefetcher.acquire(key, prefetcher.groups[key])
            (bound if action == "enter" else kept).append((key, views.tensors[0].detach(), fill))
            if action == "keep":
                prefetcher.release(fill)
        elif action == "leave" and bound:
            prefetcher.release(bound.pop()[2])
        elif action == "let go":
            kept.clear()
        elif action == "reset":
            prefetcher.reset()
        assert all((tensor == key).all() for key, tensor, _ in bound + kept)
    while bound:
        prefetcher.release(bound.pop()[2])
    kept.clear()
    assert_no_slot_is_lost(prefetcher)


def test_a_use_that_was_never_released_is_recovered(make):
    prefetcher = make(slots=1)
    prefetcher.acquire(1, prefetcher.groups[1])
    prefetcher.recover()
    use(prefetcher, 4)
    assert not prefetcher.transport.fallbacks.messages
