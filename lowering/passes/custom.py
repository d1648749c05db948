"""Passes that are not ours: plain functions on a `torch.fx.GraphModule`, from entry points and imported modules."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import typing
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, overload

from lowering.errors import BadInput, CannotLower, LoweringError
from lowering.ir.program import Program
from lowering.passes import options, registry
from lowering.passes.base import Changes, Fidelity, Pass
from lowering.support import plugins
from lowering.support.sections import plural

F = TypeVar("F", bound=Callable[..., Any])
_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_declared: dict[str, type[FunctionPass]] = {}


@dataclasses.dataclass(frozen=True)
class FunctionPass(Pass):
    """A subclass stands for one function, and has a field for each of its parameters after the first."""

    _function: ClassVar[Callable[..., Any]]
    _error_bound: ClassVar[float | None]

    def __reduce__(self) -> tuple[Any, ...]:
        """The class is made at run time, so a batch's worker finds it again by the pass's name."""
        return _rebuild_pass, (self.name, vars(self))

    def apply(self, program: Program) -> Changes:
        from lowering.rewrite.fx import apply_function

        def call(module: Any) -> Any:
            try:
                return type(self)._function(module, **vars(self))
            except LoweringError:
                raise
            except (Exception, SystemExit) as error:
                raise CannotLower(f"the function raised {plugins.describe(error)}") from error

        counts = dict(apply_function(program, call)._asdict())
        done = ", ".join(f"{verb} {plural(count, 'node')}" for verb, count in counts.items() if count)
        return Changes(done or "changed nothing", counts, error_bound=self._error_bound)


def _rebuild_pass(name: str, values: dict[str, Any]) -> Pass:
    return registry.find(name)(**values)


def from_function(function: Any, name: str | None = None, error_bound: float | None = None) -> type[FunctionPass]:
    """A class stands for an instance of it, as with `torch.fx`'s own `PassBase`."""
    declared = next((it for it in _declared.values() if it._function is function), None)
    if declared and error_bound is None:
        name, error_bound = name or declared.name, declared._error_bound
    if not callable(function):
        raise TypeError(f"a pass is text or a function on a GraphModule, not {type(function).__name__}")
    name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
    target = function() if isinstance(function, type) else function
    members = {
        "name": name,
        "fidelity": Fidelity.LOSSY if error_bound else Fidelity.ROUNDING,
        "_function": staticmethod(target),
        "_error_bound": float(error_bound) if error_bound else None,
        "__doc__": function.__doc__ or "A function on the graph module.",
    }
    fields = _fields_of(target)
    return dataclasses.make_dataclass(name, fields, bases=(FunctionPass,), namespace=members, frozen=True, kw_only=True)


def _fields_of(function: Callable[..., Any]) -> list[Any]:
    """A parameter is an option if text can be read as its annotation, or else as the type of its default."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise TypeError("a pass takes the GraphModule as its first argument")
    fields = []
    for parameter in parameters[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        default, hint = parameter.default, _annotation(parameter, getattr(function, "__globals__", {}))
        if options.can_read(hint) and not hasattr(Pass, parameter.name) and parameter.name not in ("name", "fidelity"):
            default = tuple(default) if isinstance(default, list) else default
            field = dataclasses.field() if default is parameter.empty else dataclasses.field(default=default)
            fields.append((parameter.name, hint, field))
        elif default is parameter.empty:
            raise TypeError(f"the parameter {parameter.name} cannot be an option, so it needs a default")
    return fields


def _annotation(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    if parameter.annotation is not parameter.empty:
        try:
            return typing.get_type_hints(type("", (), {"__annotations__": {"it": parameter.annotation}}), scope)["it"]
        except NameError:  # a name that is imported only for type checkers
            return object
    return str if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)


@overload
def graph_pass(function: F, /) -> F: ...
@overload
def graph_pass(*, name: str | None = None, error_bound: float | None = None) -> Callable[[F], F]: ...
def graph_pass(function: Any = None, /, *, name: str | None = None, error_bound: float | None = None) -> Any:
    """Make a function on a `torch.fx.GraphModule` a pass, under its own name or under `name`.

    With `error_bound` the pass is lossy, and verification allows each output that relative error.
    """
    if error_bound is not None and not 0 <= error_bound < math.inf:
        raise ValueError(f"error_bound is a relative error, such as 0.01, not {error_bound}")

    def declare(function: F) -> F:
        kind = from_function(function, name, error_bound)
        if not _NAME.fullmatch(kind.name):
            raise ValueError(f"{kind.name!r} cannot be the name of a pass")
        earlier = _declared.get(key := options.normal(kind.name))
        # A module that is run again, as a notebook's cell is, replaces its own passes.
        if key in registry.names() or (earlier and earlier._function.__module__ != kind._function.__module__):
            raise ValueError(f"there is a pass named {kind.name} already")
        _declared[key] = kind
        return function

    return declare if function is None else declare(function)


def names() -> list[str]:
    """Loads no plug-in. One that has the name of a built-in pass is left out."""
    installed = {options.normal(it.name): it.name for it in plugins.entry_points(plugins.PASSES)}
    found = installed | {key: kind.name for key, kind in _declared.items()}
    return sorted(name for key, name in found.items() if key not in registry.names())


def find(name: str) -> type[Pass] | None:
    """Loads only the plug-in of this name, so that a broken one costs only itself."""
    if kind := _declared.get(key := options.normal(name)):
        return kind
    entries = {it.value: it for it in plugins.entry_points(plugins.PASSES) if options.normal(it.name) == key}
    if len(entries) > 1:
        raise BadInput(f"several packages offer a pass named {name}: {' and '.join(sorted(entries))}")
    try:
        for entry in entries.values():
            return from_function(entry.load(), entry.name)
        function = plugins.imported_function(name)
        return from_function(function, name) if function else None
    except (Exception, SystemExit) as error:
        raise BadInput(f"the plug-in pass {name} cannot be loaded: {plugins.describe(error)}") from error
