"""Computes nodes a span of rows at a time, so that what lies between them is never whole."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import attrgetter

import psutil
import torch
from torch import Tensor

from offload_disk.activations.fakes import HOST, has_no_values
from offload_disk.activations.tokens.graph import Cost, Node, Operand, Span
from offload_disk.activations.tokens.rules import Attention
from offload_disk.activations.trees import map_leaves
from offload_disk.io.platform.pages import trim_heap

MOST_CHUNKS = 128
"""More would save next to nothing, and leave the device waiting for Python."""
_LEAST_TRIMMED = 2 << 20


class InRam(IntEnum):
    """What waits in RAM during attention. Each includes the one before."""

    NOTHING = 0
    RESULTS = 1
    """The rows that are finished, until the keys and values are freed."""
    KEYS = 2
    """The keys and values, which come to the device a few heads at a time."""


@dataclass(frozen=True)
class Chunks:
    tokens: int
    in_ram: InRam = InRam.NOTHING

    def __str__(self) -> str:
        return f"{self.tokens} tokens" + ("", " with results in RAM", " with keys and values in RAM")[self.in_ram]


def ancestors(roots: Iterable[Node], *, by_rows: bool = False) -> list[Node]:
    """The roots and the pending nodes that they read, or read row by row, in the order of recording."""
    found = {node for node in roots if node.value is None}
    stack = list(found)
    while stack:
        for operand in stack.pop().operands:
            if (node := operand.pending) and node not in found and (operand.window or not by_rows):
                found.add(node)
                stack.append(node)
    return sorted(found, key=attrgetter("index"))


class Sweeper:
    def __init__(self, chunks: Chunks, live: Callable[[], list[Node]], *, sample: bool = False) -> None:
        """`live` gives the nodes that the model still holds. With `sample`, fake tensors skip most chunks."""
        self.chunks = chunks
        self.split_sweeps = 0
        self._live, self._sample = live, sample
        self._most_needed = 0
        """The most RAM that the process has held just after its heap was trimmed."""

    def compute(self, targets: list[Node], *, are_keys: bool = False) -> None:
        """Give each target its value, which may then be in RAM."""
        while targets := [node for node in targets if node.value is None]:
            self._advance([node for node in targets if node.length == targets[0].length], are_keys)

    def _advance(self, targets: list[Node], are_keys: bool) -> None:
        """Compute the targets, or else something that must come before them."""
        nodes = ancestors(targets, by_rows=True)
        for node in nodes:
            if needed := [each for operand in node.operands if not operand.window and (each := operand.pending)]:
                is_attention = node.cost is Cost.ATTENTION and node.axis > 0
                del nodes, node  # They would keep alive what the sweeps below are done with.
                return self.compute(needed, are_keys=is_attention)
        if kept := self._worth_keeping(nodes, targets):
            del nodes, node
            return self.compute(kept)
        attends = any(node.cost is Cost.ATTENTION for node in nodes)
        self._sweep(
            nodes, targets, self.chunks.in_ram >= (InRam.KEYS if are_keys else InRam.RESULTS) and (are_keys or attends)
        )

    def _worth_keeping(self, nodes: list[Node], targets: list[Node]) -> list[Node]:
        """The nodes of a sweep that a later sweep needs too, and that would be costly to compute again."""
        inside, live = set(nodes), self._live()
        used_here, used_later = _rows_read(nodes), _rows_read(set(ancestors(live)) - inside)
        for node in live:
            used_later[node].append((0, node.length))
        largest = max(node.layout.nbytes for node in targets)
        kept, costs = [], dict.fromkeys(targets, Cost.LITTLE)
        for node in nodes:
            if node in costs:
                continue
            inherited = (costs[each] for operand in node.operands if (each := operand.pending))
            cost = costs[node] = max((node.cost, *inherited))
            shared = any(a < d and c < b for a, b in used_here[node] for c, d in used_later[node])
            if shared and (cost is Cost.ATTENTION or (cost is Cost.MATMUL and node.layout.nbytes <= largest)):
                kept.append(node)
                costs[node] = Cost.LITTLE
        return kept

    def _sweep(self, nodes: list[Node], targets: list[Node], to_ram: bool) -> None:
        length = targets[0].length
        step = max(self.chunks.tokens, -(-length // MOST_CHUNKS))
        spans = [(start, min(start + step, length)) for start in range(0, length, step)]
        self.split_sweeps += len(spans) > 1
        slack = max(max(node.layout.nbytes for node in targets) // 2, _LEAST_TRIMMED)
        self._limit_free_heap(targets[0], slack)
        values = {
            node: torch.empty_like(node.layout, device=HOST if to_ram and len(spans) > 1 else node.device)
            for node in targets
        }
        for number, span in enumerate(spans):
            if self._sample and number not in (0, len(spans) // 2) and all(map(has_no_values, values.values())):
                continue
            self._compute_span(nodes, values, span, slack)
        for node, value in values.items():
            node.value = value
            node.forget()

    def _compute_span(self, nodes: list[Node], values: dict[Node, Tensor], span: Span, slack: int) -> None:
        readers: dict[Node, Counter[Span]] = defaultdict(Counter)
        for node in values:
            readers[node][span] = 0
        for node in reversed(nodes):
            for rows in readers[node]:
                for operand in node.operands:
                    if (source := operand.pending) and (needed := operand.source_rows(rows)):
                        readers[source][needed] += 1
        computed: dict[tuple[Node, Span], Tensor] = {}

        def read(reader: Node, rows: Span, operand: Operand) -> Tensor | None:
            if operand.axis is None:
                if isinstance(operand.source, Node) and reader.cost is not Cost.ATTENTION:
                    bring_back(operand.source)
                return operand.whole()
            if (own := operand.own_rows(rows)) is None:
                return None
            if (source := operand.pending) is None:
                part = operand.whole().narrow(operand.axis, own[0], own[1] - own[0])
                return part.to(operand.source.device) if isinstance(operand.source, Node) else part
            needed = operand.source_rows(rows)
            assert operand.window and needed
            readers[source][needed] -= 1
            flat = computed[source, needed] if readers[source][needed] else computed.pop((source, needed))
            return operand.window.over(flat)

        for node in nodes:
            for rows, count in list(readers[node].items()):
                result = self._call(node, rows, partial(read, node, rows))
                if node in values and rows == span:
                    values[node].narrow(node.axis, span[0], span[1] - span[0]).copy_(result)
                if count:
                    computed[node, rows] = node.in_memory_order(result)
                del result
                self._limit_free_heap(node, slack)

    def _limit_free_heap(self, node: Node, slack: int) -> None:
        """glibc keeps what is freed, and seldom uses it again for an aligned block of the same size.

        Trimmed pages must be faulted in again, so they are left while the process stays near what it has needed.
        """
        if node.device == HOST and not self._sample and node.layout.nbytes > _LEAST_TRIMMED:
            resident = psutil.Process().memory_info
            if resident().rss > self._most_needed + slack:
                trim_heap()
                self._most_needed = max(self._most_needed, resident().rss)

    def _call(self, node: Node, rows: Span, read: Callable[[Operand], Tensor | None]) -> Tensor:
        args, kwargs = map_leaves(read, node.arguments, Operand)
        function = node.function
        if isinstance(function, Attention) and node.axis > 0 and self.chunks.in_ram is InRam.KEYS:
            function = function.by_heads
        elif isinstance(function, Attention):
            args = tuple(each.to(node.device) for each in args)
        unchanged = node.autocast == autocast_dtype(node.device)
        with nullcontext() if unchanged else torch.autocast(node.device.type, node.autocast, bool(node.autocast)):
            result = function(*args, **kwargs)
        expected = [rows[1] - rows[0] if axis == node.axis else size for axis, size in enumerate(node.layout.shape)]
        if list(result.shape) != expected or result.dtype != node.layout.dtype:
            raise RuntimeError(
                f"A chunk of {function} has the shape {list(result.shape)} and the dtype {result.dtype}, where "
                f"{expected} and {node.layout.dtype} were expected. Set max_activation_memory=None."
            )
        return result


def _rows_read(readers: Iterable[Node]) -> dict[Node, list[Span]]:
    spans: dict[Node, list[Span]] = defaultdict(list)
    for reader in readers:
        for operand in reader.operands:
            if source := operand.pending:
                rows = operand.source_rows((0, reader.length)) if operand.window else (0, source.length)
                spans[source] += [rows] if rows else []
    return spans


def bring_back(node: Node) -> None:
    """Move a value that waits in RAM to its device."""
    assert node.value is not None
    node.value = node.value.to(node.device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None
