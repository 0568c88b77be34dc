"""`offload-disk doctor`: what will make this machine slow, and what to do about it."""

import json
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from packaging.requirements import Requirement
from rich.console import Console
from rich.table import Table
from rich.text import Text

from offload_disk.cli.notices import NO_BF16, lacks_bf16
from offload_disk.cli.versions import installed_version
from offload_disk.integrations.tested import TESTED, is_newer
from offload_disk.recipes.paths import expanded
from offload_disk.store import default_folder

_COLORS = {"ok": "green", "info": "blue", "warning": "yellow"}
_ALWAYS_SHOWN = ("torch", "diffusers")


def doctor(
    path: Annotated[
        Path | None,
        typer.Argument(help="A spill folder, or a checkpoint's file or folder.", show_default="the spill folder"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Show what will make this machine slow, each finding with its fix."""
    import torch
    from huggingface_hub.constants import HF_HUB_CACHE

    from offload_disk.io.diagnosis import Finding, diagnose

    path = expanded(path or default_folder()).absolute()
    findings = [
        *diagnose(path, Path(HF_HUB_CACHE)),
        *(Finding(name, *_library(name)) for name in _ALWAYS_SHOWN),
    ]
    others = (
        Finding(name, *_library(name)) for name in TESTED if name not in _ALWAYS_SHOWN and installed_version(name)
    )
    findings += [finding for finding in others if finding.status != "ok"]
    if torch.cuda.is_available() and lacks_bf16(torch.device("cuda")):
        findings.append(Finding("bf16", "warning", *NO_BF16))
    system = {
        "offload_disk": installed_version("offload-disk"),
        "python": platform.python_version(),
        "os": platform.platform(),
    }
    if as_json:
        print(json.dumps({**system, "path": str(path), "findings": [asdict(each) for each in findings]}, indent=2))
        return

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        text = Text(finding.detail)
        if finding.fix:
            text.append(f"\n{finding.fix}", style="bold")
        table.add_row(Text(finding.status, style=_COLORS[finding.status]), finding.check, text)
    console = Console(markup=False, highlight=False)
    version = system["offload_disk"] or "(not installed)"
    console.print(f"offload-disk {version}, Python {system['python']}, {system['os']}", soft_wrap=True)
    console.print(f"{path}{'' if path.exists() else ' (does not exist yet)'}\n", soft_wrap=True)
    console.print(table)


def _library(name: str) -> tuple[Any, ...]:
    """A finding's status, detail and fix: the installed version, against the declared range and the tested one."""
    declared = metadata.requires("offload-disk") if installed_version("offload-disk") else None
    wanted = next((each for each in map(Requirement, declared or ()) if each.name == name), Requirement(name))
    version = installed_version(name)
    if version and wanted.specifier.contains(version, prereleases=True):
        if not is_newer(name, version):
            return "ok", version
        fix = f"If a model fails to load or run, try `pip install {name}=={TESTED[name]}`."
        return "warning", f"{version} is newer than {TESTED[name]}, the last that was tested", fix
    detail = f"{version} is outside the supported range" if version else "not installed"
    return "warning", detail, f'Run `pip install "{wanted}"`.'
