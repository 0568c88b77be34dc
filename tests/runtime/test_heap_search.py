import threading

import torch

from offload_disk.runtime.tensors import swapping


def test_many_tensors_in_an_unknown_container_can_be_swapped_beside_another_thread():
    tensors, done = [torch.zeros(1) for _ in range(40)], threading.Lock()
    elsewhere = list(tensors)
    with done, swapping.steady_counts():
        threading.Thread(target=lambda: done.acquire()).start()
        counts = swapping.idle_counts(tensors)
        assert None not in counts and swapping.swap(tensors, 0, counts[0], torch.ones(1))
    assert elsewhere[0].item() == 1
