"""Computes a graph of pending values in one pass from the top row to the bottom.

In each round every node advances by at most one strip, as far as its inputs have come. A row is computed once and
freed when its last consumer has read it, so a chain of convolutions holds only its halos and adds no arithmetic.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection

from offload_disk.activations.autoencoders.graph import Node, Store, Strip, with_ancestors
from offload_disk.io import trim_heap

_MOST_STRIPS = 128
_WORTH_TRIMMING = 1 << 20


def sweep(wanted: Collection[Node], kept: Collection[Node], store: Store, strip_bytes: int) -> None:
    """Compute every row of the `wanted` nodes.

    Nodes in `kept` end up stored, or stay so. The rows of all others are freed, also of those that were stored.
    """
    nodes = with_ancestors(wanted)
    pending = [node for node in nodes if node.compute]
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in pending:
        for source in node.inputs:
            consumers[source].append(node)
    count = min(max(-(-max((node.nbytes for node in nodes), default=0) // strip_bytes), 2), _MOST_STRIPS)
    rounds = 0
    while any(node.done < node.height for node in wanted):
        rounds += 1
        goals = {node: min(-(-node.height * rounds // count), node.height) for node in wanted}
        _pass_goals_to_inputs(pending, goals, count)
        for node in pending:
            if _advance(node, goals.get(node, 0)):
                if node in kept:
                    store.add(node.strips[-1])
                for value in (*node.inputs, node):
                    if value not in kept:
                        value.release(min(map(_next_row_needed, consumers[value]), default=value.done))
        if strip_bytes >= _WORTH_TRIMMING:
            trim_heap()  # Stored strips lie between freed ones, whose pages the process would otherwise keep.
    for node in pending:
        if node in kept:
            node.inputs, node.compute, node.overhead = [], None, 0
        else:
            node.strips.clear()
            node.done = 0


def _pass_goals_to_inputs(pending: list[Node], goals: dict[Node, int], count: int) -> None:
    for node in reversed(pending):
        goal = goals[node] = min(goals.get(node, 0), node.done + -(-node.height // count))
        if goal > node.done:
            needed = node.window.needs(node.done, goal)[1]
            for source in node.inputs:
                goals[source] = max(goals.get(source, 0), needed)


def _advance(node: Node, goal: int) -> bool:
    """Compute as many rows before `goal` as the inputs allow. Returns whether there were any."""
    start, needs = node.done, node.window.needs
    available = min(source.done for source in node.inputs)
    stop = start + bisect_right(range(start + 1, goal + 1), available, key=lambda stop: needs(start, stop)[1])
    if stop == start or node.compute is None:
        return False
    rows = node.compute([source.rows(*needs(start, stop)) for source in node.inputs], start, stop)
    node.strips.append(Strip(start, stop, rows))
    node.done = stop
    return True


def _next_row_needed(consumer: Node) -> int:
    if consumer.done == consumer.height:
        return consumer.inputs[0].height
    return consumer.window.needs(consumer.done, consumer.done + 1)[0]
