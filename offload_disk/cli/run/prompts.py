"""The prompts file: one prompt on each line, however the editor saved it."""

import codecs
import re
import unicodedata
from pathlib import Path

from offload_disk.cli.paths import expanded
from offload_disk.errors import ArgumentError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")
_END_OF_FILE = "\x1a"  # which Windows' `copy` appends


def read_prompts(path: Path) -> list[str]:
    try:
        data = expanded(path).read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    # Files that were joined have marks in the middle, and text pasted from the web has no-break spaces.
    text = unicodedata.normalize("NFC", _decode(data, path)).replace("\ufeff", "").replace("\xa0", " ")
    lines = _LINE_END.split(text.removesuffix(_END_OF_FILE))
    for number, line in enumerate(lines, 1):
        if control := _CONTROL.search(line):
            raise ArgumentError(f"Line {number} of {path} is not text: it has {control[0]!r}. Save it as plain UTF-8.")
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise ArgumentError(f"{path} holds no prompt. Write one on each line.")
    return prompts


def _decode(data: bytes, path: Path) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        # In UTF-16 the high byte of every space, line end and Latin letter is zero. A stray zero is not enough.
        even, odd = data[0::2].count(0), data[1::2].count(0)
        encoding = "utf-8" if abs(even - odd) <= len(data) // 8 else "utf-16-be" if even > odd else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        # Nothing tells the legacy code pages apart, and a wrong guess would change the prompt unseen.
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise ArgumentError(f"Line {number} of {path} is not valid {encoding.upper()}. Save it as UTF-8.") from None
