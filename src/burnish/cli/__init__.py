"""The command line: the only part of Burnish that prints."""

import gc
import importlib
import os
import signal
import sys
import threading
from typing import Any

import click

from burnish.engine import interrupts

from .. import engine, passes
from ..deferred_import import defer_sympy
from ..garbage import raise_gc_threshold
from .console import print_error, print_text

_COMMANDS = ("run", "optimize", "compare", "inspect", "profile", "import-olive", "list", "schema", "cache")
_MODULE_NAMES = {"import-olive": "import_olive", "list": "listing"}
_INTERRUPTED_EXIT_CODE = 130
_INTERRUPTED_MESSAGE = "Interrupted. Existing outputs are unchanged."
_CLEANUP_TIMEOUT_SECONDS = 3


class _Interrupt(BaseException):
    """Raised for SIGINT and SIGTERM. click would turn a `KeyboardInterrupt` into exit code 1."""


class _LazyCommandGroup(click.Group):
    """Loads a command's module when it is asked for, and turns errors into messages and exit codes."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULE_NAMES.get(cmd_name, cmd_name)}")
        command: click.Command = module.run_command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}. {passes.base.format_suggestion(args[0], _COMMANDS)}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, BrokenPipeError:
            raise
        except KeyboardInterrupt:
            print_text(_INTERRUPTED_MESSAGE, "yellow", stderr=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)
        except Exception as error:
            if interrupts.is_interrupted():  # An extension module turns the interrupt into an ImportError.
                raise _Interrupt from None
            if os.environ.get("BURNISH_TRACEBACK"):
                raise
            burnish_error = engine.errors.to_burnish_error(error)
            print_error(f"Error: {burnish_error}")
            ctx.exit(burnish_error.exit_code)


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="burnish")
def burnish() -> None:
    """Prepare ONNX models for deployment, with the evidence that they are still right.

    Start with `burnish run quickstart`. Exit codes: 0 passed, 1 a limit was missed, 2 bad recipe, model or data,
    3 the target is unavailable or rejected the model.
    """


def main() -> None:
    defer_sympy()
    for stream in (sys.stdout, sys.stderr):  # A name in any script must not crash a console with a legacy code page.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal_numbers = [
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN
    ]
    try:
        for signal_number in signal_numbers:
            signal.signal(signal_number, _raise_interrupt)
        with interrupts.watch_signals(_raise_interrupt, _schedule_forced_exit), raise_gc_threshold():
            burnish(prog_name="burnish", windows_expand_args=False)
    except BaseException as error:
        if isinstance(error, _Interrupt) or isinstance(error.__context__, _Interrupt):
            sys.stderr.write(f"{_INTERRUPTED_MESSAGE}\n")
            sys.exit(_INTERRUPTED_EXIT_CODE)
        raise
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        gc.freeze()  # Skips a full collection at interpreter exit.


def _raise_interrupt(signal_number: int, frame: object) -> None:
    raise _Interrupt


def _schedule_forced_exit() -> None:
    """ONNX Runtime checks for termination only between nodes. The next run removes what a forced exit leaves."""
    timer = threading.Timer(_CLEANUP_TIMEOUT_SECONDS, os._exit, [_INTERRUPTED_EXIT_CODE])
    timer.daemon = True
    timer.start()
