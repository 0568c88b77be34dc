"""Ten times the blocks, or the requests, cost ten times the work. It is counted in calls, so no clock is involved."""

import itertools
import sys
import threading

import pytest

from tests.support import denoisers
from tests.support.offloading import stream


def work_of(folder, blocks, requests):
    pipe, count = denoisers.wan(num_layers=blocks, num_attention_heads=2, ffn_dim=32), itertools.count()
    offload = stream(pipe, folder, share_passes=True)
    calls = [denoisers.call_of(pipe, number, guided=True, steps=3) for number in range(requests)]
    pipe.set_progress_bar_config(disable=True)
    threading.setprofile(profile := lambda *_: next(count))
    sys.setprofile(profile)
    try:
        offload.run_many(calls, 4)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    assert offload.stats().passes_shared == 2 * requests
    offload.close()
    return next(count)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("small", "large"), [((4, 4), (40, 4)), ((1, 4), (1, 40))], ids=["blocks", "requests"])
def test_work_grows_in_proportion(tmp_path, small, large):
    ratio = work_of(tmp_path / "large", *large) / work_of(tmp_path / "small", *small)
    print(f"{ratio:.1f} times the work")
    assert ratio < 11
