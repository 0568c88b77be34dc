"""A run never loses a picture, and never takes an output for finished that is not."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import diffusers
import numpy as np
import pytest
from PIL import Image

from offload_disk.cli.run.pending import PendingOutputs
from offload_disk.errors import OffloadError
from offload_disk.generation import outputs
from offload_disk.generation.media import Clip
from offload_disk.generation.names import free_files
from offload_disk.generation.sounds import Sound
from offload_disk.generation.truncation import is_whole
from offload_disk.generation.writing import write
from offload_disk.recipes import fingerprints, loading
from tests.support.commands import SHORT, STREAMED, invoke, run
from tests.support.twins.twin import picture

pytestmark = pytest.mark.usefixtures("workplace")
TINY = "--steps 1 --size 16"


def names_in(folder):
    return sorted(file.name for file in Path(folder).iterdir() if not file.is_symlink())


@pytest.mark.slow
def test_without_a_files_name_a_result_takes_the_next_free_one():
    run(f"sd -p fox {TINY}")
    fox = Path("output.png").read_bytes()
    assert "Saved output_2.png" in run(f"sd -p owl {TINY}").stdout
    assert Path("output.png").read_bytes() == fox and names_in(".") == ["output.png", "output_2.png"]
    run(f"sd -p elk {TINY} -o output.png")
    assert Image.open("output.png").info["parameters"].startswith("elk")


def test_a_batch_in_a_folder_replaces_none_of_an_earlier_batch():
    run("ddpm --steps 1 --count 2 -o v1.5/")
    Path("v1.5/output-1.png").unlink()
    run("ddpm --steps 1 --count 2 -o v1.5")
    assert names_in("v1.5") == ["output-2.png", "output_2-1.png", "output_2-2.png"]


def test_writers_that_choose_at_the_same_time_get_different_names():
    writers = 8
    have_chosen = threading.Barrier(writers, timeout=60)

    def save(number):
        with free_files(Path("output.png"), 1) as (file,):
            have_chosen.wait()
            write(Clip([picture(number)]), file, str(number))

    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(save, range(writers)))
    assert sorted(int(Image.open(name).info["parameters"]) for name in names_in(".")) == list(range(writers))


def interrupt_after(jobs, line, monkeypatch):
    add, finished = PendingOutputs.add, []

    def add_until_ctrl_c(self, job, results):
        add(self, job, results)
        finished.append(job)
        if len(finished) == jobs:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PendingOutputs, "add", add_until_ctrl_c)
        result = invoke(f"{STREAMED} {line}")
    assert result.exit_code == 130 and "A rerun goes on" in result.stdout


@pytest.mark.parametrize(
    ("line", "name"),
    [("sd --count 2", "grid.png"), (f"wan {SHORT} --frames 5", "grid.gif")],
    ids=["images", "videos"],
)
@pytest.mark.slow
def test_an_interrupted_grid_goes_on_from_its_finished_cells(line, name, monkeypatch):
    line = f"{line} -p 'un café' -p 狐 --seed 1,2 {TINY} --grid"
    run(f"{line} -o whole/{name}")
    interrupt_after(3, f"{line} -o resumed/{name}", monkeypatch)
    (cells,) = Path("resumed").iterdir()
    first = min(file for file in cells.iterdir() if file.suffix in (".png", ".tiff"))
    first.write_bytes(first.read_bytes()[: first.stat().st_size // 2])

    result = run(f"{line} -o resumed/{name}")
    assert "2 of 4 generations of the grid are finished already" in result.stdout
    assert "each of 2 generations" in result.stdout
    assert names_in("resumed") == names_in("whole") == [name]
    assert Path("resumed", name).read_bytes() == Path("whole", name).read_bytes()


def test_kept_cells_do_not_enter_a_grid_with_other_settings(monkeypatch):
    line = "ddpm --seed 1,2 --grid"
    interrupt_after(1, f"{line} --steps 1", monkeypatch)
    assert "finished already" not in run(f"{line} --steps 2").stdout
    assert len(list(Path().glob("unfinished-grid-*/*.png"))) == 1


def test_a_grid_that_could_not_be_saved_is_made_from_its_cells_without_the_model(monkeypatch):
    def refuse(clip, file, parameters):
        raise OffloadError("The drive is full.")

    line = "ddpm --seed 1,2 --grid --steps 1"
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write", refuse)
        assert invoke(f"{STREAMED} {line}").exit_code == 1
    monkeypatch.setattr(loading, "load", lambda *_: pytest.fail("the weights were loaded"))
    run(line)
    assert names_in(".") == ["output.png"]


@pytest.mark.slow
def test_a_rerun_sees_another_scheduler_class_in_the_index_and_an_empty_output():
    shutil.copytree("sd", "mine")
    line = f"mine -p a --seed 1,2 {TINY}"
    run(line)
    first = min(Path("outputs").iterdir())
    content = first.read_bytes()
    first.write_bytes(b"")
    assert run(line).stdout.count("Saved") == 1 and first.read_bytes() == content

    index = Path("mine/model_index.json")
    other = {"scheduler": ["diffusers", diffusers.DDPMScheduler.__name__]}
    index.write_text(json.dumps(json.loads(index.read_text()) | other))
    assert run(line).stdout.count("Saved") == 2


@pytest.mark.parametrize("suffix", [".png", ".mp4", ".wav"])
def test_an_output_that_is_cut_anywhere_is_not_whole(suffix):
    sound = Sound(np.zeros((1, 801), np.float32), 8000)
    clips = {".png": Clip([picture()]), ".mp4": Clip([picture(), picture(1)], 8, sound), ".wav": Clip([], sound=sound)}
    write(clips[suffix], file := Path(f"a{suffix}"), "a fox\nSteps: 1")
    assert is_whole(file)
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        assert not is_whole(file), size


def test_a_large_file_is_read_once_and_told_apart_by_any_byte(monkeypatch):
    file, reads, digest = Path("weights.bin"), [], fingerprints._digest
    monkeypatch.setattr(fingerprints, "_digest", lambda *args: reads.append(args) or digest(*args))
    with file.open("wb") as stream:
        stream.truncate(65 << 20)
    before, written = fingerprints.fingerprint([file]), file.stat()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 60)  # a file that was written just now is not cached
    assert [fingerprints.fingerprint([file]) for _ in range(3)] == [before] * 3 and len(reads) == 2

    with file.open("r+b") as stream:
        stream.seek(12_345_678)
        stream.write(b"\1")
    if os.name == "posix":  # where the time of the last change cannot be set back
        os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert fingerprints.fingerprint([file]) != before
    file.unlink()
