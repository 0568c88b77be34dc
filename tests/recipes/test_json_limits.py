"""The limits on the configs and indexes of a checkpoint."""

import os

import pytest

from offload_disk.errors import OffloadError
from offload_disk.recipes.folders import LocalFolder
from offload_disk.recipes.sources import MAX_JSON_BYTES, MAX_JSON_DEPTH, read_json


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_a_huge_file_is_refused_by_its_size(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    os.truncate(tmp_path / "config.json", MAX_JSON_BYTES + 1)
    with pytest.raises(OffloadError, match="the limit is 32,000,000"):
        read_json(LocalFolder(tmp_path), "config.json")


@pytest.mark.parametrize("depth", [MAX_JSON_DEPTH + 1, 50_000])
def test_deep_nesting_is_refused(tmp_path, depth):
    (tmp_path / "config.json").write_text(nested(depth))
    with pytest.raises(OffloadError, match="deeper than the limit of 64"):
        read_json(LocalFolder(tmp_path), "config.json")


def test_nesting_at_the_limit_is_read(tmp_path):
    (tmp_path / "config.json").write_text(nested(MAX_JSON_DEPTH))
    assert "a" in read_json(LocalFolder(tmp_path), "config.json")
