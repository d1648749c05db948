"""The command line, and the one place where errors become exit statuses."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer

import lowering
from lowering.errors import BadInput
from lowering.support.failures import Failure
from lowering.support.interrupts import Interrupted, raise_on_signals

from . import completion, mistakes, process, usage
from .views.terminal import print_error, print_json

PROGRAM = "lower-model"
_COMMANDS = ("run", "inspect", "diff", "verify", "reduce", "passes", "targets", "grid", "weights")
_HELP = """Apply lowering passes to torch.export programs: .pt2 in, .pt2 out.

Examples:
  lower-model inspect model.pt2
  lower-model run model.pt2 -o real.pt2 -p complex --verify
  lower-model diff model.pt2 real.pt2

Exit status: 0 done; 1 the programs differ; 2 bad usage or input; 3 the program cannot be lowered; 70 a bug.
"""


def _print_version(asked: bool) -> None:
    if asked:
        print(PROGRAM, lowering.__version__)
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", "-V", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks, and warnings from torch.")] = False,
) -> None:
    pass


def _guard_closed_pipe(command: Callable[..., None]) -> Callable[..., None]:
    """Typer would give a closed pipe status 1, which here means that two programs differ."""

    @functools.wraps(command)
    def guarded(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise Interrupted(process.CLOSED_PIPE) from None

    return guarded


def build(only: str | None = None) -> typer.Typer:
    """Each module of `commands` defines the command of its name, as its function `command`."""
    app = typer.Typer(
        cls=usage.Group,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback(**usage.split_help(_HELP))(_root)
    for name in [only] if only in _COMMANDS else _COMMANDS:
        command = importlib.import_module(f"{__package__}.commands.{name}").command
        app.command(name, cls=usage.Command, **usage.split_help(command.__doc__ or ""))(_guard_closed_pipe(command))
    return app


def execute(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags, debug = [word for word in arguments[:end] if word != "--debug"], "--debug" in arguments[:end]
    if flags[:1] == ["help"]:
        flags = [*flags[1:2], "--help"]
    process.prepare(debug=debug)
    if completion.answer_bash():
        return 0
    try:
        try:
            app = typer.main.get_command(build(flags[0] if flags else None))
            status = app.main([*flags, *arguments[end:]] or ["--help"], PROGRAM, standalone_mode=False)
            sys.stdout.flush()
            return int(status or 0) if arguments else BadInput.status
        except typer.TyperException as error:
            raise mistakes.explain(error, PROGRAM, _COMMANDS) from error
        except typer.Abort as error:  # Typer takes any EOFError for the user's Ctrl-D
            raise error.__cause__ or error from None
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise BadInput(f"cannot write {error.filename or 'the output'}: {error.strerror}") from error
            raise
    except BrokenPipeError:
        raise
    except Exception as error:
        failure = Failure.of(error)
    print_error(failure.text, failure.traceback if debug else "")
    if "--json" in flags:
        with contextlib.suppress(OSError):
            print_json({"version": 1, "status": failure.status, "error": failure.to_json()})
    return failure.status


def main() -> NoReturn:
    try:
        raise_on_signals()
        process.leave(execute(sys.argv[1:]))
    except BrokenPipeError:
        process.die_of(process.CLOSED_PIPE)
    except Interrupted as interruption:
        process.die_of(interruption.signal)
