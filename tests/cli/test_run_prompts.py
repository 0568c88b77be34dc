import unicodedata

import pytest

from offload_disk.cli.prompts import read_prompts
from offload_disk.errors import ArgumentError

PROMPTS = ["a lighthouse, at dusk", 'un café "très" noir', "# 灯台 🌊"]
TEXT = "\n".join(PROMPTS)

SAVED = {
    "UTF-8": f"{TEXT}\n".encode(),
    "no last line end": TEXT.encode(),
    "Notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": f"\ufeff{TEXT}".encode("utf-16-be"),
    "UTF-16 LE without a mark": TEXT.encode("utf-16-le"),
    "UTF-16 BE without a mark": TEXT.encode("utf-16-be"),
    "UTF-32": TEXT.encode("utf-32"),
    "pasted from the web": TEXT.replace(" ", "\xa0").encode(),
    "accents apart, as on macOS": unicodedata.normalize("NFD", TEXT).encode(),
    "CR alone": TEXT.replace("\n", "\r").encode(),
    "blank lines and padding": ("\n\n" + TEXT.replace("\n", " \t\n\u00a0\n  ") + "\n\n").encode(),
    "joined with copy": b"".join(f"{prompt}\r\n".encode("utf-8-sig") for prompt in PROMPTS) + b"\x1a",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_prompts_are_read_as_people_save_them(content, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(content)
    assert read_prompts([tmp_path / "prompts.txt"]) == PROMPTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a cat\r\nun café".encode("cp1252"), "Save it as .*UTF-8"),
        (b"PK\x03\x04\x00\x00", "Line 1 of .* is not text"),
        (b"a lighthouse\x00\nthe sea.\n", "Line 1 of .* is not text"),
        (b" \n\r\n", "holds no prompt"),
        (b"", "holds no prompt"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(content, message, tmp_path):
    (tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(ArgumentError, match=message):
        read_prompts([tmp_path / "prompts.txt"])
