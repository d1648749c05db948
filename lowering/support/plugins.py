"""Load the user's own code: modules named by `--import`, and entry points of installed packages.

No name in a `.pt2` file or a recipe can make this import a module that the user has not installed as a plug-in.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lowering.errors import BadInput, CannotLower, LoweringError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PASSES, RULES, COMPLEX_RULES = "lower_model.passes", "lower_model.rules", "lower_model.complex_rules"
_imported: dict[str, ModuleType] = {}
_given: dict[str, ModuleType] = {}  # the same, by the names as they were given


@cache
def entry_points(group: str) -> list[EntryPoint]:
    from importlib import metadata

    return sorted(metadata.entry_points(group=group), key=lambda entry: (entry.name, entry.value))


def imported_function(name: str) -> Any:
    """The public `MODULE.FUNCTION` that a module of `import_modules` itself defines, or None."""
    module_name, _, attribute = name.rpartition(".")
    if (module := _imported.get(module_name)) is None or attribute.startswith("_"):
        return None
    function = vars(module).get(attribute)
    home = f"{getattr(function, '__module__', '')}."
    return function if callable(function) and home.startswith(f"{module.__name__}.") else None


def imported_modules() -> list[str]:
    """What `import_modules` has been given, as another process can import it from any folder."""
    return [str(module.__file__) if _is_path(name) else name for name, module in _given.items()]


def import_modules(names: Iterable[str] | None) -> list[Path]:
    """Import each module name or `.py` file, once, and return the files that they were read from."""
    files = []
    for name in names or ():
        try:
            module = _import_file(Path(name)) if _is_path(name) else _import_name(name)
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot import {name}: {describe(error)}") from error
        _imported[Path(name).stem if _is_path(name) else name] = _given[name] = module
        if file := name if _is_path(name) else getattr(module, "__file__", None):
            files.append(Path(file))
    return files


def describe(error: BaseException) -> str:
    """An exception of the user's code in one line, with the innermost place outside this package and torch."""
    import traceback

    text = str(error) if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
    folders = (str(Path(__file__).parents[1]) + os.sep, "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(folders) and not _is_library(frame.filename)]
    return text + (f" (at {Path(theirs[-1].filename).name}:{theirs[-1].lineno})" if theirs else "")


def guard_rule(function: Callable[..., Any]) -> Callable[..., Any]:
    """The user's rule, which now declines its node where it would raise."""

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except LoweringError:
            raise
        except Exception as error:
            raise CannotLower(f"its rule {function.__name__} raised {describe(error)}") from error

    return guarded


@cache
def load_rules(group: str) -> list[str]:
    """Import the rules of installed packages, and return a warning for each package that is broken."""
    warnings = []
    for entry in entry_points(group):
        try:
            entry.load()
        except (Exception, SystemExit) as error:
            warnings.append(f"the plug-in rules {entry.name} cannot be loaded: {describe(error)}")
    return warnings


def _is_library(file: str) -> bool:
    return "torch" in Path(file).parts or Path(file).is_relative_to(Path(importlib.__file__).parent)


def _is_path(name: str) -> bool:
    return name.endswith(".py") or os.sep in name


def _import_name(name: str) -> ModuleType:
    # The current folder comes last, so that a file there cannot stand in for an installed module.
    if (here := os.getcwd()) not in sys.path and name.partition(".")[0] not in sys.modules:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            sys.path.append(here)
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise BadInput("there is no such file")
    real = path.resolve()
    name = path.stem
    # The file keeps its own name as a module unless another module has it.
    while (known := _file_of(name)) is not None and known != real:
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, real)
    if spec is None or spec.loader is None:
        raise BadInput("it is not a Python file")
    if str(real.parent) not in sys.path:
        sys.path.append(str(real.parent))  # for the modules beside it
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


def _file_of(name: str) -> Path | None:
    """Where the module of this name is, imported or not; None if the name is free."""
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "").resolve()
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    return Path(spec.origin or "").resolve() if spec else None
