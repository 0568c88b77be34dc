"""`install` and `uninstall`: diffusers' own calls run on this backend."""

import weakref
from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

from offload_disk.api.enable import enable
from offload_disk.api.handle import Offload
from offload_disk.api.options import KEYWORDS, parse_options, resolve_device
from offload_disk.integrations import loading
from offload_disk.integrations.pipelines import models_of
from offload_disk.integrations.seam import Redirect
from offload_disk.runtime import Session

_installed = ExitStack()


def install(*, low_memory_loading: bool = False, **defaults: Any) -> None:
    """Run diffusers' `enable_group_offload` and `apply_group_offloading` on this backend.

    `defaults` are keywords of `enable_group_offload`, for what a call leaves out. Models that are offloaded by
    separate calls share one session, and the budgets cover them together. With `low_memory_loading`, every
    `from_pretrained` and `from_single_file` runs as under that context manager. A second call replaces the first.
    """
    parse_options(defaults)
    uninstall()
    with ExitStack() as changes:
        changes.callback(Redirect(partial(_enable, defaults, weakref.WeakValueDictionary()), KEYWORDS).close)
        if low_memory_loading:
            changes.enter_context(loading.low_memory_loading(defaults.get("offload_to_disk_path")))
        _installed.push(changes.pop_all())


def uninstall() -> None:
    """Undo `install`. Models that are offloaded stay so."""
    _installed.close()


def _enable(
    defaults: dict[str, Any],
    sessions: weakref.WeakValueDictionary[Hashable, Session],
    target: Any,
    given: dict[str, Any],
) -> Offload:
    # None is how diffusers' calls leave an argument out, but this one is not theirs, and its None means "never".
    stated = {name: value for name, value in given.items() if value is not None or name == "max_activation_memory"}
    options = parse_options(defaults | stated)
    # Without a budget, a disk path decides whether weights rest in RAM, and one plan cannot say both.
    budgeted = options.max_device_memory is not None or options.max_host_memory is not None
    key = resolve_device(options.onload_device), budgeted or bool(options.offload_to_disk_path)
    shared = sessions.get(key)
    if shared is not None and shared.closed:
        shared = None
    if shared is not None and {component.module for component in shared.components} - {*models_of(target).values()}:
        for name in ("max_device_memory", "max_host_memory"):  # what an earlier call asked for the other models stands
            if getattr(options, name) is None:
                setattr(options, name, getattr(shared.settings, name))
    handle = enable(target, options, shared)
    sessions[key] = handle._session
    return handle
