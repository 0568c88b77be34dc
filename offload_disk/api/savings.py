"""What the savings did, for a run's summary."""

from typing import NamedTuple

from offload_disk.api.handle import Offload
from offload_disk.scheduling import Router


class Shared(NamedTuple):
    encoder_calls: int  # that were answered from a result
    why_no_passes: str  # empty if there were none to share
    most_together: int  # of the generations that shared a read


def what_was_shared(offload: Offload) -> Shared:
    routers = _routers(offload)
    return Shared(
        sum(router.encoder_results.answered for router in routers),
        next(filter(None, (router.model.why_apart for router in routers)), ""),
        max((router.model.most_together for router in routers), default=1),
    )


def why_nothing_is_reused(offload: Offload) -> str:
    reasons = (router.layer_results.reason for router in _routers(offload) if router.layer_results)
    return next(reasons, "") or "no step follows the first"


def _routers(offload: Offload) -> list[Router]:
    return list(filter(None, map(Router.of, dict.fromkeys(offload._models().values()))))
