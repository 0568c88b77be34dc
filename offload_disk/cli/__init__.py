"""The `offload-disk` command. Each of its commands is a module of this package."""

import io
import re
import sys
import warnings
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from offload_disk.cli.notices import quiet_notices
from offload_disk.cli.versions import installed_version
from offload_disk.errors import ArgumentError, OffloadError, OffloadWarning

_COMMANDS = ("run", "serve", "plan", "doctor", "tune", "clean", "bench")
_FAILED, _WRONG_ARGUMENT, _INTERRUPTED = 1, 2, 130
_FLAG_OF = {
    "onload_device": "--device",
    "max_device_memory": "--max-device-memory",
    "max_host_memory": "--max-host-memory",
    "offload_to_disk_path": "--offload-to-disk-path",
    "offload_type": "--offload-type",
    "persistence_threshold": "--persistence-threshold",
    "io_backend": "--io-backend",
}
_KEYWORD = re.compile(rf"(?<!\S)({'|'.join(_FLAG_OF)})(?=[ =])")  # and not a part of a path
_OVERLONG_WORD = re.compile(r"(?<!\S)(\S{150})\S{100,}(\S{150})")  # such as a mistaken value that a message quotes
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Commands(TyperGroup):
    """Imports only the command that is asked for, and ends a failed one with one line and an exit code."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        # A mistyped name is compared with all that are loaded.
        for name in (cmd_name,) if cmd_name in _COMMANDS else _COMMANDS:
            if name not in self.commands:
                self.add_command(_load(name), name)
        return self.commands.get(cmd_name)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args:  # Typer shows the help by raising
            return super().parse_args(ctx, args)
        try:
            return super().parse_args(ctx, args)
        except typer.TyperException as error:
            _fail(error.format_message(), error.exit_code)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            _fail("interrupted", _INTERRUPTED)
        except typer.TyperException as error:
            _fail(error.format_message(), error.exit_code)
        except BrokenPipeError:
            raise  # `| head` has seen enough, and Typer leaves quietly
        except (OffloadError, OSError) as error:
            message = str(error)
            if ctx.invoked_subcommand in ("run", "serve", "plan"):  # the library names keywords, not flags
                message = _KEYWORD.sub(lambda match: _FLAG_OF[match[1]], message)
            _fail(message, _WRONG_ARGUMENT if isinstance(error, ArgumentError) else _FAILED)


class _Command(TyperCommand):
    """Lists its flags under their headings in plain text. Typer's panels cut long names short in 80 columns."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)


def _load(name: str) -> Any:
    """The module's function of its own name, or its `app` if the command has commands of its own."""
    module = import_module(f"{__name__}.{name}")
    if hasattr(module, "app"):
        return typer.main.get_group(module.app)
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, cls=_Command)(getattr(module, name))
    return typer.main.get_command(single)


def _fail(message: str, code: int) -> NoReturn:
    message = _OVERLONG_WORD.sub(r"\1...\2", message)
    one_line = " ".join(line.strip() for line in message.splitlines() if line.strip())
    typer.echo(f"error: {_escaped(one_line)}", err=True)
    raise typer.Exit(code)


def _escaped(message: str) -> str:
    """A message may quote a stranger's file, and a terminal would obey its control characters."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], message)


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"offload-disk {installed_version('offload-disk') or '(not installed)'}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run diffusers models that fit neither the GPU nor RAM, streamed from disk."""


def main() -> None:
    show_with_source = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, OffloadWarning):
            print(f"warning: {_escaped(str(message))}", file=sys.stderr)
        else:
            show_with_source(message, category, *where, **more)

    warnings.showwarning = show
    quiet_notices()
    if isinstance(sys.stdout, io.TextIOWrapper):  # redirected on Windows, it lacks most letters that a path may have
        sys.stdout.reconfigure(errors="backslashreplace")
    # On Windows, Typer would expand the `*`, `~` and `%NAME%` of a prompt.
    app(prog_name="offload-disk", windows_expand_args=False)
