"""Submits calls so that each arrives when the one before it has made a step."""

import threading


def submit_a_step_apart(offload, calls):
    """Returns their results. A call that makes no step lets the next one in when it ends."""
    futures, arrived, lock = {}, threading.Event(), threading.RLock()

    def submit(index):
        with lock:
            if index == len(calls):
                arrived.set()
            elif index not in futures:
                futures[index] = offload.submit(calls[index], on_step=lambda *_: submit(index + 1))
                futures[index].add_done_callback(lambda _: submit(index + 1))

    submit(0)
    assert arrived.wait(250)
    return [futures[index].result() for index in range(len(calls))]
