"""What the commands want to know of activations before a run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from offload_disk.activations import autoencoders
from offload_disk.activations.choosing import Choice, Room, choose
from offload_disk.activations.fakes import ACCELERATOR, HOST
from offload_disk.activations.rehearsal import RecordedCall
from offload_disk.activations.tokens.prediction import method_for
from offload_disk.api.options import parse_options, resolve_device
from offload_disk.errors import ArgumentError
from offload_disk.integrations.chunking import attention_backends
from offload_disk.io.device_memory import DeviceMemory
from offload_disk.plan import Plan
from offload_disk.runtime.budgets import room_beside
from offload_disk.runtime.counters import Gauge
from offload_disk.runtime.device_budget import ACTIVATION_MARGIN as ACTIVATION_MARGIN
from offload_disk.runtime.device_budget import DeviceBudget
from offload_disk.runtime.transfer import streams

UNLIMITED = 1 << 60


def usable_device_bytes(onload_device: str) -> int | None:
    """What a card has now for weights and activations. None on the CPU, and for a card that is not here."""
    with suppress(ArgumentError):
        device = resolve_device(onload_device)
        if module := streams.stream_module(device):
            return DeviceBudget(DeviceMemory(device, module), Gauge()).usable()
    return None


def dry_room(plan: Plan, usable: int | None, onload_device: str, **keywords: Any) -> tuple[Room, int]:
    """What a call's activations have room for, and the peak beyond which it is chunked.

    `usable` is what the card has for weights and activations together. None: any amount, unless there is no card.
    """
    options, device = parse_options(keywords), torch.device(onload_device)
    usable = None if plan.on_cpu else usable or UNLIMITED
    room = Room(*room_beside(plan, options.settings(device), plan.limits.host, usable, 0))
    budget = options.device_budget("max_activation_memory", device)
    return room, budget if isinstance(budget, int) else room.device if budget else UNLIMITED


def dry_choices(
    models: Mapping[str, nn.Module], calls: Iterable[RecordedCall], room: Room, on_cpu: bool
) -> dict[str, Choice]:
    """For each model, or each of an autoencoder's directions, the choice for its largest call."""
    device, choices = HOST if on_cpu else ACCELERATOR, dict[str, Choice]()
    for call in calls:
        name, module = call.component, models[call.component].get_submodule(call.path)
        if call.method == "forward":
            method = method_for(module, device)
        else:
            name, method = f"{name}.{call.method}", autoencoders.method_for(module, call.method, device)
        with attention_backends:
            choice = choose(method, call.args, call.kwargs, room)
        choices[name] = max(
            choice, choices.get(name, choice), key=lambda each: each.plain.device if each.plain else UNLIMITED
        )
    return choices
