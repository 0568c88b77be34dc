"""Weightless models for the planner, and what must hold of every plan."""

import torch
from torch import nn

from offload_disk.plan import Footprint, Grouping, Model, Tier

KIB, MIB = 2**10, 2**20


class Block(nn.Module):
    """A module with a `forward`. Its keywords are children or, for a number, a weight of that many bytes."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, weight(part) if isinstance(part, int) else part)

    def forward(self):
        raise AssertionError("planning must not run a model")


def weight(nbytes):
    return nn.Parameter(torch.empty(nbytes, dtype=torch.uint8, device="meta"), requires_grad=False)


def layer(nbytes):
    return Block(weight=nbytes)


def table(nbytes, **options):
    return nn.Embedding(nbytes, 1, _weight=weight(nbytes).view(nbytes, 1), _freeze=True, **options)


def stack(count, *layers):
    """A model of `count` equal blocks, each made of layers of these sizes."""
    blocks = [Block(**{f"layer{at}": layer(nbytes) for at, nbytes in enumerate(layers)}) for _ in range(count)]
    return Block(blocks=nn.ModuleList(blocks))


def describe(module, name="model", uses=1, threshold=0, **grouping):
    sizes, ties, firsts = {}, {}, {}
    for weight_name, tensor in module.state_dict(keep_vars=True).items():
        sizes[weight_name] = tensor.nbytes
        if (first := firsts.setdefault(id(tensor), weight_name)) != weight_name:
            ties[weight_name] = first
    return Model(name, module, Grouping(**grouping), uses, threshold, sizes, ties)


def names(plan, *tiers):
    return [placed.name for placed in plan.groups if not tiers or placed.tier in tiers]


def footprint(group):
    """Padded weight by weight, and differently for the two tiers, as real extents are."""
    count = sum(len(member.weights) for member in group.members)
    return Footprint(round_up(group.nbytes + 512 * count), round_up(group.nbytes + 64 * count))


def round_up(nbytes):
    return -(-nbytes // 4096) * 4096


def check_groups(plan, models):
    """Every weight is bound once, by a module at or above it that can be hooked."""
    for model in models:
        placed_groups = [placed for placed in plan.groups if placed.component == model.name]
        assert len({placed.name for placed in placed_groups}) == len(placed_groups)
        bound = [(name, m.module, p) for p in placed_groups for m in p.group.members for name in m.weights]
        assert sorted(name for name, _, _ in bound) == sorted(model.sizes)

        tiers = {name: placed.tier for name, _, placed in bound}
        for name, first in model.ties.items():
            assert (tiers[name] is Tier.PERSISTED) == (tiers[first] is Tier.PERSISTED)

        hooked = {path: placed for _, path, placed in bound}
        for name, path, _ in bound:
            assert not path or name.startswith(path + ".")
        for path in filter(None, hooked):
            assert type(model.module.get_submodule(path)).forward is not nn.Module.forward
            assert all(hooked[above].group.outer for above in _ancestors(path) if above in hooked)


def check_memory(plan, limits, measure=footprint):
    """The rings hold what streams, the totals are the sum of their parts, and no typed budget is exceeded."""

    def held(*tiers):
        return [(placed.group, measure(placed.group)) for placed in plan.groups if placed.tier in tiers]

    streamed = held(Tier.DISK) if limits.on_cpu else held(Tier.DISK, Tier.HOST)
    most_slots = (3 if limits.on_cpu else 2) if limits.overlap else 1
    assert (1 <= plan.slots <= most_slots) if streamed else plan.slots == 0
    assert all(size.slot <= plan.slot_bytes for group, size in streamed if not group.outer)
    outer = {(group.component, group.members[0].module): size.slot for group, size in streamed if group.outer}
    for (component, path), nbytes in outer.items():
        assert nbytes + sum(outer.get((component, above), 0) for above in _ancestors(path)) <= plan.outer_bytes
    assert plan.slot_bytes % 4096 == plan.outer_bytes % 4096 == plan.chunk_bytes % 4096 == 0
    assert all(group.table for group, _ in held(Tier.ROWS))

    arena = plan.slots * plan.slot_bytes + plan.outer_bytes
    if limits.on_cpu:
        assert not held(Tier.DEVICE) and plan.staging_bytes == 0
        device, host = 0, arena + sum(size.host for _, size in held(Tier.HOST, Tier.PERSISTED))
    else:
        if held(Tier.DISK, Tier.DEVICE):
            assert 0 < plan.chunk_bytes <= 256 * MIB
            assert plan.staging_bytes % plan.chunk_bytes == 0 and plan.staging_bytes >= 2 * plan.chunk_bytes
        device = limits.fixed_device + arena + sum(size.slot for _, size in held(Tier.DEVICE, Tier.PERSISTED))
        host = sum(size.host for _, size in held(Tier.HOST))
        if limits.staging_on_device:
            device += plan.staging_bytes
        else:
            host += plan.staging_bytes
    assert (plan.device_bytes, plan.host_bytes) == (device, limits.fixed_host + host)

    if limits.host is None:
        assert not held(Tier.HOST)
    elif not limits.soft_host:
        assert plan.host_bytes <= limits.host
    if limits.device is None:
        assert not held(Tier.DEVICE)
    elif not limits.soft_device:
        assert plan.device_bytes <= limits.device


def _ancestors(path):
    while path:
        path = path.rpartition(".")[0]
        yield path
