"""Passes that are not ours: plain functions on a `torch.fx.GraphModule`, from entry points and imported modules."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from lowering.errors import BadInput, CannotLower, LoweringError
from lowering.passes import options
from lowering.passes.base import Changes, Fidelity, Pass, Trait
from lowering.passes.discovery import find_built_in
from lowering.support import plugins
from lowering.support.sections import plural

if TYPE_CHECKING:
    from lowering.ir.program import Program

F = TypeVar("F", bound=Callable[..., Any])
_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_TRAITS = (Trait.REWRITES, Trait.ADDS_VALUES, Trait.CHANGES_SHAPES, Trait.FOLDS)
# An option becomes an attribute of the pass, so it cannot have one of these names.
_RESERVED = {*dir(Pass), *dir(type(Pass)), "name", "fidelity"} - {"traits", "phase"}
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
    if (pass_class := find(name)) is None:
        raise BadInput(f"there is no pass {name!r}")
    return pass_class(**values)


def from_function(function: Any, name: str | None = None) -> type[FunctionPass]:
    """The pass keeps what `graph_pass` declared of the function."""
    if declared := _find_declared(function):
        return _make_class(function, name or declared.name, declared._error_bound, declared.traits)
    name = name or _name_of(function)
    # Reports, dumps and the history know a pass by its name, so this one is named as `--import` would name it.
    if find_built_in(name.partition(":")[0]):
        name = f"{getattr(function, '__module__', None) or '__main__'}.{name}"
    return _make_class(function, name, None, ())


def _find_declared(function: Any) -> type[FunctionPass] | None:
    return next((known for known in _declared.values() if known._function is function), None)


def _name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _make_class(function: Any, name: str, error_bound: float | None, traits: tuple[Trait, ...]) -> type[FunctionPass]:
    """A class stands for an instance of it, as with `torch.fx`'s own `PassBase`."""
    if not callable(function):
        raise TypeError(f"a pass is text or a function on a GraphModule, not {type(function).__name__}")
    target = function() if isinstance(function, type) else function
    members = {
        "name": name,
        "fidelity": Fidelity.LOSSY if error_bound else Fidelity.ROUNDING,
        "_function": staticmethod(target),
        "_error_bound": float(error_bound) if error_bound else None,
        "__doc__": function.__doc__ or "A function on the graph module.",
    }
    pass_class: type[FunctionPass] = dataclasses.make_dataclass(
        name, _fields_of(target), bases=(FunctionPass,), namespace=members, frozen=True, kw_only=True
    )
    pass_class.traits, pass_class.phase = traits, Pass.phase  # last, in place of the defaults of options so named
    return pass_class


def _fields_of(function: Callable[..., Any]) -> list[Any]:
    """A parameter is an option if text can be read as its annotation, or else as the type of its default."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise TypeError("a pass takes the GraphModule as its first argument")
    fields = []
    for parameter in parameters[1:]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        default, hint = parameter.default, _resolve_type(parameter, getattr(function, "__globals__", {}))
        if options.can_read(hint) and parameter.name not in _RESERVED:
            default = tuple(default) if isinstance(default, list) else default
            field = dataclasses.field() if default is parameter.empty else dataclasses.field(default=default)
            fields.append((parameter.name, hint, field))
        elif default is parameter.empty:
            raise TypeError(f"the parameter {parameter.name} cannot be an option, so it needs a default")
    return fields


def _resolve_type(parameter: inspect.Parameter, scope: dict[str, Any]) -> Any:
    if parameter.annotation is not parameter.empty:
        try:
            return typing.get_type_hints(type("", (), {"__annotations__": {"x": parameter.annotation}}), scope)["x"]
        except NameError:  # a name that is imported only for type checkers
            return object
    return str if parameter.default is None or parameter.default is parameter.empty else type(parameter.default)


@overload
def graph_pass(function: F, /) -> F: ...
@overload
def graph_pass(
    *, name: str | None = None, error_bound: float | None = None, traits: Iterable[str] = ()
) -> Callable[[F], F]: ...
def graph_pass(
    function: Any = None, /, *, name: str | None = None, error_bound: float | None = None, traits: Iterable[str] = ()
) -> Any:
    """Make a function on a `torch.fx.GraphModule` a pass, under its own name or under `name`.

    With `error_bound` the pass is lossy, and verification allows each output that relative error.
    `traits` say what it does to the graph, so that an order in which it would spoil another's records is refused.
    """
    if error_bound is not None and not 0 <= error_bound < math.inf:
        raise ValueError(f"error_bound is a relative error, such as 0.01, not {error_bound}")
    words = [traits] if isinstance(traits, str) else list(traits)
    if unknown := [word for word in words if word not in _TRAITS]:
        raise ValueError(f"{unknown[0]!r} is not a trait; there are {', '.join(_TRAITS)}")
    declared_traits = (Trait.REWRITES, *map(Trait, words)) if words else ()  # each of the others is a rewrite too

    def declare(function: F) -> F:
        if (known := _find_declared(function)) and error_bound is None:  # it is given a further name
            pass_class = _make_class(function, name or known.name, known._error_bound, declared_traits or known.traits)
        else:
            pass_class = _make_class(function, name or _name_of(function), error_bound, declared_traits)
        if not _NAME.fullmatch(pass_class.name):
            raise ValueError(f"{pass_class.name!r} cannot be the name of a pass")
        earlier = _declared.get(key := options.normal(pass_class.name))
        # A module that is run again, as a notebook's cell is, replaces its own passes.
        is_taken = earlier and earlier._function.__module__ != pass_class._function.__module__
        if is_taken or find_built_in(key):
            raise ValueError(f"there is a pass named {pass_class.name} already")
        _declared[key] = pass_class
        return function

    return declare if function is None else declare(function)


def names() -> list[str]:
    """Loads no plug-in. One that has the name of a built-in pass is left out."""
    installed = {options.normal(entry.name): entry.name for entry in plugins.entry_points(plugins.PASSES)}
    found = installed | {key: pass_class.name for key, pass_class in _declared.items()}
    return sorted(name for key, name in found.items() if not find_built_in(key))


def find(name: str) -> type[Pass] | None:
    """Loads only the plug-in of this name, so that a broken one costs only itself."""
    if pass_class := _declared.get(key := options.normal(name)):
        return pass_class
    installed = plugins.entry_points(plugins.PASSES)
    entries = {entry.value: entry for entry in installed if options.normal(entry.name) == key}
    if len(entries) > 1:
        raise BadInput(f"several packages offer a pass named {name}: {' and '.join(sorted(entries))}")
    try:
        for entry in entries.values():
            return from_function(entry.load(), entry.name)
        function = plugins.imported_function(name)
        return from_function(function, name) if function else None
    except (Exception, SystemExit) as error:
        raise BadInput(f"the plug-in pass {name} cannot be loaded: {plugins.describe(error)}") from error
