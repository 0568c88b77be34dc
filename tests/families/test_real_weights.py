"""A published checkpoint, read in place from the hub's cache."""

import contextlib

import pytest
import torch
import transformers

import offload_disk

NAME = "google/flan-t5-base"


@pytest.mark.hub
@torch.no_grad()
@pytest.mark.slow
def test_the_flan_t5_encoder_gives_the_same_bits_block_by_block(tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)("a lighthouse at dusk", return_tensors="pt")
    expected = transformers.T5EncoderModel.from_pretrained(NAME)(**tokens).last_hidden_state
    model = transformers.T5EncoderModel.from_pretrained(NAME)
    block_bytes = sum(weight.nbytes for weight in model.encoder.block.parameters())

    offload = offload_disk.enable_group_offload(model, "cpu", num_blocks_per_group=1, offload_to_disk_path=tmp_path)
    with contextlib.closing(offload):
        for _ in range(2):
            assert torch.equal(model(**tokens).last_hidden_state, expected)
        stats = offload.stats()

    assert block_bytes <= stats.bytes_read < 2 * block_bytes and stats.results_reused == 1
    assert stats.bytes_written == 0
    assert stats.peak_host_bytes < block_bytes / 2
