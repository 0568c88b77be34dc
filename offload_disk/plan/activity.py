"""Detects which modules are called in a loop, so that the plan can give them memory first.

A tiled or chunked VAE's decoder is called many times in a row while the denoiser is idle, and so is one of two experts.
"""

from collections import deque
from statistics import median_low

from offload_disk.plan.records import Tier
from offload_disk.plan.result import Plan
from offload_disk.plan.tree import is_below

_LONGEST_LOOP = 8  # calls
_UNPAID_ROUNDS = 2  # rounds that save nothing: the new residents, and later the old ones, must be read
_LEAST_SHARE = 16  # a new plan must save at least 1/16 of the size of all weights

Entry = tuple[str, str]
"""A component's name in the plan, and the path of the module through which it is called."""


class Activity:
    def __init__(self) -> None:
        self._favoured: frozenset[Entry] = frozenset()
        self._recent: deque[Entry] = deque(maxlen=_LONGEST_LOOP)
        self._rounds: dict[Entry, int] = {}  # the rounds so far of each entry's latest loop
        self._expected: dict[Entry, int] = {}  # the rounds of the loop before that one
        self._loops: dict[Entry, frozenset[Entry]] = {}
        self._plan: Plan | None = None
        self._savings: dict[frozenset[Entry], float] = {}  # each loop's saving under that plan

    def favoured(self, component: str) -> frozenset[str]:
        """The paths of the component's modules that are the first to get memory."""
        return frozenset(path for name, path in self._favoured if name == component)

    def see(self, entry: Entry, plan: Plan) -> bool:
        """Record a call that is about to start. Returns whether what is favoured has changed."""
        recent = list(self._recent)
        self._recent.append(entry)
        if entry in recent:
            self._loops[entry] = frozenset(recent[-1 - recent[::-1].index(entry) :])
            self._rounds[entry] += 1
        else:
            self._expected[entry], self._rounds[entry] = self._rounds.get(entry, 0), 1
        loop = self._loops.get(entry, self._favoured)
        if loop == self._favoured:
            return False
        if plan is not self._plan:
            self._plan, self._savings = plan, {}
        if loop not in self._savings:
            self._savings[loop] = _saving(loop, plan)
        # A loop that has lasted longer than expected is assumed to last as long again.
        rounds = max(self._expected[entry] - self._rounds[entry] + 1, self._rounds[entry])
        if self._savings[loop] * (rounds - _UNPAID_ROUNDS) * _LEAST_SHARE <= 1:
            return False
        self._favoured = loop
        return True


def _saving(loop: frozenset[Entry], plan: Plan) -> float:
    """The share of all weights that a round of the loop would not transfer if it had the idle modules' memory."""
    running, idle = {tier: list[int]() for tier in Tier}, dict.fromkeys(Tier, 0)
    for placed in plan.groups:
        paths = {path for name, path in loop if name == placed.component}
        if placed.group.reused:
            continue
        if is_below(placed.group.members[0].module, paths):
            running[placed.tier].append(placed.nbytes)
        else:
            idle[placed.tier] += placed.nbytes
    read = _kept(running[Tier.DISK], idle[Tier.HOST] + idle[Tier.DEVICE])
    copied = _kept(running[Tier.DISK] + running[Tier.HOST], idle[Tier.DEVICE])
    return max(read, copied) / max(sum(map(sum, running.values())) + sum(idle.values()), 1)


def _kept(travelling: list[int], room: int) -> int:
    """How many of these bytes could stay resident. Room for less than a typical group would stay unused."""
    return min(sum(travelling), room) if travelling and room >= median_low(travelling) else 0
