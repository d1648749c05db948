"""The entry point, and the one place where errors become exit statuses."""

from __future__ import annotations

import importlib
import pkgutil
import sys

import typer

from lowering.errors import LoweringError

from . import commands
from .views.terminal import print_error

BUG = 70


def build() -> typer.Typer:
    """Each module of `commands` defines the command of its name, as its function `command`."""
    app = typer.Typer(
        help="Apply lowering passes to torch.export programs: .pt2 in, .pt2 out.",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"{commands.__name__}.{module.name}").command)
    return app


def main() -> None:
    debug = "--debug" in sys.argv[1:]
    try:
        build()([arg for arg in sys.argv[1:] if arg != "--debug"], prog_name="lower-model")
    except Exception as error:
        if debug:
            import traceback

            traceback.print_exc()
        if isinstance(error, LoweringError):
            print_error(str(error))
            sys.exit(error.status)
        print_error(f"a bug in lower-model: {type(error).__name__}: {error}\n  hint: --debug shows the traceback")
        sys.exit(BUG)
