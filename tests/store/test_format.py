import json
import shutil
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from offload_disk.errors import OffloadError
from offload_disk.store import SpillFolder, header, read_header
from tests.support.stores import awkward_weights, checkpoint, extents_of, holds, noise, spill_files

FUZZ = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
EDITS = st.lists(st.tuples(st.integers(0, 400), st.binary(min_size=1, max_size=4)), min_size=1, max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("F32"),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


def edited(content, edits):
    content = bytearray(content)
    for offset, data in edits:
        content[offset : offset + len(data)] = data
    return bytes(content)


def with_length(text):
    return len(text).to_bytes(8, "little") + text


def assert_refused_or_within_the_file(path, content):
    path.write_bytes(content)
    try:
        entries = read_header(path)
    except OffloadError as error:
        assert str(path) in str(error)
    else:
        assert all(8 <= entry.offset <= entry.offset + entry.length <= len(content) for entry in entries.values())


def test_a_folder_of_format_version_1_opens(store, folder):
    """The fixture is never written again: a change that fails here would orphan every user's files."""
    shutil.copytree(Path(__file__).parent / "version_1", folder)
    assert [file.model for file in SpillFolder(folder).files()] == ["version 1"]
    spilled = store.spill(extents_of(awkward_weights()))
    assert store.bytes_written == 0
    assert holds(store, spilled, awkward_weights())


@FUZZ
@given(edits=EDITS, length=st.integers(0, 600))
def test_a_damaged_checkpoint_header_is_refused_or_harmless(tmp_path, edits, length):
    assert_refused_or_within_the_file(tmp_path / "f", edited(save({"a": noise(2, 3), "b": noise(4)}), edits)[:length])


@FUZZ
@given(entry=JSON | st.fixed_dictionaries({"dtype": JSON, "shape": JSON, "data_offsets": JSON}))
def test_any_json_as_an_entry_is_refused_or_harmless(tmp_path, entry):
    assert_refused_or_within_the_file(tmp_path / "f", with_length(json.dumps({"w": entry}).encode()) + bytes(64))


@settings(FUZZ, max_examples=40)
@given(edits=EDITS)
def test_a_damaged_spill_header_never_changes_the_result(store, folder, edits):
    tensors = {"w": noise(5)}
    store.spill(extents_of(tensors))
    (path,) = spill_files(folder)
    intact = path.read_bytes()
    path.write_bytes(edited(intact, edits))
    assert holds(store, store.spill(extents_of(tensors)), tensors)
    assert path.read_bytes() == intact


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((10**8 + 1).to_bytes(8, "little"), "limit is 100,000,000"),
        (with_length(b'{"a":0,"b":0,"c":0}'), "limit is 2"),
        (with_length(b"[" * 100_000), "recursion"),
        (with_length(b"[]"), "no JSON object"),
        (with_length(b"{}")[:-1], "ends within"),
        (with_length(b'{"w":{"dtype":"U8","shape":[9],"data_offsets":[0,9]}}'), "outside the file"),
    ],
    ids=range(6),
)
def test_a_header_past_a_limit_is_refused_with_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(header, "MAX_ENTRIES", 2)
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(OffloadError, match=cause):
        read_header(tmp_path / "f")


def test_ten_times_the_weights_take_ten_times_the_calls_and_the_memory(store, tmp_path):
    def cost(count):
        tensors = checkpoint(tmp_path / str(count), {str(n): noise(4, seed=n) for n in range(count)})
        calls = 0

        def count_call(*event):
            nonlocal calls
            calls += 1

        tracemalloc.start()
        sys.setprofile(count_call)
        try:
            store.reclaim(store.spill(store.locate(tensors)).values())
            return calls, tracemalloc.get_traced_memory()[1]
        finally:
            sys.setprofile(None)
            tracemalloc.stop()

    few, many = cost(60), cost(600)
    assert many[0] < 11 * few[0] and many[1] < 11 * few[1]
