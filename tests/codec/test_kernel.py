"""The Triton kernel without a GPU: its results in the interpreter, and its compilation for real cards."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from offload_disk.codec import decoder
from tests.support import encoded
from tests.support.native import require

RX_6800 = ("hip", "gfx1030", 32)


@pytest.fixture(autouse=True)
def triton_with_a_private_cache(monkeypatch, tmp_path):
    require(importlib.util.find_spec("triton"), "needs Triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def compile_for(target):
    import triton
    from triton.backends.compiler import GPUTarget

    from offload_disk.codec import kernel

    signature = {"table": "*i64", "source": "*u8", "destination": "*u8", "first_row": "i32", "tiles_per_row": "i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}
    source = triton.compiler.ASTSource(kernel.decode_tiles, signature, attrs=aligned)
    return triton.compile(source, GPUTarget(*target), kernel.OPTIONS)


@pytest.mark.slow
def test_the_interpreter_keeps_the_decoders_contract(request):
    files = [Path(__file__).with_name(name) for name in ("test_decoders.py", "test_format.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "interpreter", *files]
    command += ["--exhaustive"] if request.config.getoption("--exhaustive") else []
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(("cuda", 86, 32), id="RTX 30"),
        pytest.param(("cuda", 75, 32), id="RTX 20", marks=pytest.mark.exhaustive),
        pytest.param(("cuda", 120, 32), id="RTX 50", marks=pytest.mark.exhaustive),
        pytest.param(("hip", "gfx1100", 32), id="Radeon RX 7900", marks=pytest.mark.exhaustive),
    ],
)
def test_it_compiles_to_vector_stores_and_needs_no_scratch_memory(target):
    compiled = compile_for(target)
    if target[0] == "cuda":
        assert "st.global.v4.b32" in compiled.asm["ptx"]
        assert compiled.metadata.global_scratch_size == 0
    else:
        assert "_store_b128" in compiled.asm["amdgcn"]


def test_a_card_that_triton_cannot_compile_for_gets_one_line_and_the_right_bits(monkeypatch, capfd):
    """The real compiler, for a Radeon RX 6800. Only the launch is left out."""
    monkeypatch.setattr(decoder, "fast_decoders", lambda device: {"triton": lambda segments: compile_for(RX_6800)})
    notes = []
    chosen = decoder.Decoder("cpu", lambda cause, message: notes.append(message))
    [note] = notes
    if "not callable" in note:
        pytest.skip("this Triton compiles for the card")
    assert "unsupported target: 'gfx1030'" in note and "without compression" in note and "\n" not in note
    assert capfd.readouterr().err == ""
    values = encoded.weights(5000)
    assert torch.equal(chosen.decode(*encoded.encoded(values)), values)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(decoder, "Decoder", lambda device, note: chosen)
    assert not decoder.has_fast_decoder(torch.device("cuda"))  # so --compress is not recommended
