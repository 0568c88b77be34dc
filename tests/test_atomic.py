import os
import stat
from pathlib import Path

import pytest

from offload_disk.atomic import atomic_write

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def mode_of(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def test_the_earlier_file_stays_until_the_block_ends(tmp_path: Path) -> None:
    target = tmp_path / "a.png"
    target.write_text("old")
    with atomic_write(target) as temporary:
        temporary.write_text("new")
        assert (temporary.suffix, target.read_text()) == (".png", "old")
    assert target.read_text() == "new"
    assert list(tmp_path.iterdir()) == [target]


def test_an_interrupted_write_leaves_the_earlier_file_and_nothing_else(tmp_path: Path) -> None:
    target = tmp_path / "a.png"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(target) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


def test_two_writers_with_one_process_id_do_not_share_a_temporary_file(tmp_path: Path) -> None:
    with atomic_write(tmp_path / "a") as first, atomic_write(tmp_path / "a") as second:
        first.write_text("first")
        second.write_text("second")
    assert (tmp_path / "a").read_text() == "first"


@posix_only
def test_a_new_file_has_the_usual_permissions_whatever_the_writer_set(tmp_path: Path) -> None:
    (tmp_path / "usual").write_text("")
    with atomic_write(tmp_path / "a") as temporary:
        temporary.chmod(0o600)
    assert mode_of(tmp_path / "a") == mode_of(tmp_path / "usual")


@posix_only
def test_a_private_file_stays_private(tmp_path: Path) -> None:
    (tmp_path / "a").touch(mode=0o600)
    with atomic_write(tmp_path / "a"):
        pass
    assert mode_of(tmp_path / "a") == 0o600
