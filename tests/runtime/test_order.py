import pytest

from offload_disk.runtime.transfer import order as order_module
from offload_disk.runtime.transfer.order import Order


def wrong_guesses(order, keys):
    count = 0
    for key in keys:
        count += order.predict(0, None) != key
        order.see(key)
    return count


@pytest.mark.parametrize(
    "generation",
    [
        pytest.param("te" + "abc" * 5 + "v", id="a pipeline"),
        pytest.param("te" + "abc" * 3 + "xyz" * 3 + "v", id="two experts"),
        pytest.param("abcd" + "acd", id="a guidance pass that skips a block"),
        pytest.param("abcd" + "abcd" + "acd", id="skipping every third pass"),
        pytest.param("sasbsc", id="a module that is shared"),
    ],
)
def test_a_generation_that_repeats_is_foreseen_completely(generation):
    order = Order()
    wrong_guesses(order, generation * 3)
    assert wrong_guesses(order, generation * 2) == 0


def test_the_seed_leads_until_there_is_a_history():
    order = Order()
    order.seed = {"a": "b", "b": "c", "c": "a"}
    assert wrong_guesses(order, "abcabc") == 1


def test_uses_that_a_plan_adds_join_the_order_that_was_learned():
    order = Order().with_seed({"a": "b", "b": "c", "c": "a"})
    wrong_guesses(order, "acb" * 2)
    order = order.with_seed({"a": "x", "x": "y", "y": "b", "b": "c", "c": "z", "z": "a"})
    assert wrong_guesses(order, "axyczb" * 2) == 0


def test_a_new_loop_joins_the_order_once():
    order = Order().with_seed({"t": "t"})
    wrong_guesses(order, "t")
    order = order.with_seed({"t": "a", "a": "b", "b": "a"})
    assert wrong_guesses(order, "tab") <= 1


def test_it_looks_ahead_across_the_end_of_a_step():
    order = Order()
    wrong_guesses(order, "abcab")
    assert [order.predict(distance, None) for distance in range(5)] == list("cabca")


def test_it_forgets_the_distant_past_and_not_the_pattern(monkeypatch):
    monkeypatch.setattr(order_module, "_MEMORY", 64)
    order = Order()
    wrong_guesses(order, "tabcabcv" * 3)
    assert wrong_guesses(order, "tabcabcv" * 100) == 0
    assert len(order._history) <= 64
