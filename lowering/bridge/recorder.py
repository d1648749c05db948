"""Run a plain torch function on fake tensors, and record the ops that it calls as a template.

Inference mode turns off the layer that splits composite ops, so `matmul` is recorded as `matmul`.
"""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lowering.bridge import tensors
from lowering.bridge.fakes import SYMBOLIC, Fakes
from lowering.bridge.shapes import FRESH_FROM
from lowering.ir.graph import Argument, Graph, Node, Value
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops import effects, pure_names
from lowering.ir.program import Data
from lowering.ir.types import Type, expressions_in

aten = torch.ops.aten
_QUERIES = frozenset(["prim", "profiler"])
_SIZE_QUERIES = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten.is_same_size)
_DEFINE_SIZES = ("aten.item.", "aten._local_scalar_dense.", "aten.nonzero.")  # used by symbol, not by slot


_FRESH = re.compile(rf"(u|zuf)\d{{{len(str(FRESH_FROM))},}}")


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for an operand in the arguments of a rule."""

    index: int
    type: Type


@dataclass(eq=False)
class Template:
    """What a rule does. In the nodes' arguments, a `Sym` stands for a dynamic size."""

    graph: Graph  # its inputs are the operands
    constants: dict[Value, tuple[str, Data]]
    impure: set[Node]
    result: Any = None
    fresh: frozenset[str] = frozenset()  # the symbols of the sizes that it takes from data
    notes: tuple[str, ...] = ()


_active: ContextVar[Recorder] = ContextVar("recorder")


def constant(name: str, make: Callable[..., torch.Tensor], *args: Hashable, device: Any = "cpu") -> torch.Tensor:
    """In a rule, a tensor that `make(*args)` computes now. It becomes one weight, shared by all equal uses."""
    recorder = _active.get(None)
    return make(*args).to(device) if recorder is None else recorder.constant(name, make, args, torch.device(device))


def note(text: str) -> None:
    """In a rule, a line for the report. It is given only if the rule is taken."""
    if recorder := _active.get(None):
        recorder.note(text)


@contextlib.contextmanager
def trusted() -> Iterator[None]:
    """In a rule, run PyTorch's own definition of the op, whose conditions on sizes export has already guarded."""
    recorder = _active.get(None)
    with recorder.fakes.shapes.trusted() if recorder else contextlib.nullcontext():
        yield


def avoid_writes() -> None:
    """In a rule: from here on, a write to a tensor of the rule's own, which has no views, is recorded as a pure op."""
    if recorder := _active.get(None):
        recorder.avoids_writes = True


def is_certain(condition: bool | torch.SymBool) -> bool:
    """In a rule, whether a condition on sizes holds for every valid input."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a traceback for each error before they raise it."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    before, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = before


def _find_pure_twin(op: Any) -> Any:
    """`clamp_min.Tensor` for `clamp_min_.Tensor`, if it takes the same arguments."""
    name = op.overloadpacket.__name__
    if (
        op.namespace != "aten"
        or not (op._schema.is_mutable and name.endswith("_"))
        or torch.Tag.inplace_view in op.tags
    ):
        return None
    twin = getattr(getattr(aten, pure_names(name)[-1], None), op._overloadname, None)
    names = [[formal.name for formal in each._schema.arguments] for each in (op, twin) if each]
    return twin if twin and not twin._schema.is_mutable and names[0] == names[1] else None


class Recorder(TorchDispatchMode):
    def __init__(self, fakes: Fakes, tables: dict[Any, Data]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fakes = fakes
        self.avoids_writes = False
        self._tables = tables
        self._values: dict[int, tuple[Value, Any]] = {}  # by id; holding the fake keeps its id taken
        self._template = Template(Graph(), {}, set())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def record(self, function: Callable[..., Any], operands: Sequence[Slot], args: Any, kwargs: Any) -> Template:
        """`args` and `kwargs` hold the slots of `operands`, and literals of the IR."""
        fakes = self.fakes
        fakes.accelerator = None
        token = _active.set(self)
        try:
            with torch.inference_mode(), fakes.mode, enable_python_dispatcher(), _quiet():
                given = [fakes.of_type(slot.type) for slot in operands]
                graph = self._template.graph
                graph.inputs = [graph.new_value("operand", slot.type) for slot in operands]
                self._values = {id(fake): (value, fake) for value, fake in zip(graph.inputs, given, strict=True)}
                args, kwargs = map_leaves(
                    (args, kwargs), lambda leaf: given[leaf.index] if type(leaf) is Slot else fakes.of_literal(leaf)
                )
                with self:
                    result = function(*args, **kwargs)
                result = map_leaves(result, self._describe)
        finally:
            _active.reset(token)
            fakes.shapes.pending_fresh_unbacked_symbols.clear()
        return self._finish(result)

    def constant(self, name: str, make: Callable[..., Any], args: tuple[Any, ...], device: torch.device) -> Any:
        with _disable_current_modes():
            if (make, args) not in self._tables:
                self._tables[make, args] = tensors.to_data(make(*args))
        return self._add_constant(name, self._tables[make, args], device)

    def note(self, text: str) -> None:
        self._template.notes += (text,)

    def _add_constant(self, name: str, data: Data, device: torch.device) -> Any:
        tensor_type = data.type.dense(data.type.dtype, data.type.shape, self.fakes.device_of(device))
        with _disable_current_modes(), self.fakes.mode:
            fake = self.fakes.of_type(tensor_type)
        value = self._template.graph.new_value(name, self.fakes.type_of(fake))
        self._values[id(fake)] = value, fake
        self._template.constants[value] = name, Data(tensor_type, data.blob)
        return fake

    def _describe(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) or type(leaf) in SYMBOLIC:
            if id(leaf) in self._values:
                return self._values[id(leaf)][0]
            if isinstance(leaf, torch.Tensor):  # made from Python numbers, as by `torch.tensor`
                return self._describe(self._lift(leaf))
        return self.fakes.literal_of(leaf)

    def _lift(self, tensor: torch.Tensor) -> Any:
        with _disable_current_modes():
            real = getattr(tensor, "constant", tensor)
            assert real is not None, "a rule used a tensor that it was not given"
            data = tensors.to_data(real)
        return self._add_constant("constant", data, tensor.device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.lift_fresh.default and id(args[0]) not in self._values:
            return self._lift(args[0])
        if self.avoids_writes and (pure := _find_pure_twin(func)) and self._is_private(args[0]):
            with self:
                contents = pure(*args, **kwargs).to(args[0].dtype)
            self._values[id(args[0])] = self._describe(contents), args[0]
            return args[0]
        with self.fakes.shapes.trusted():
            result = func(*args, **kwargs)
        schema = func._schema
        if func.namespace in _QUERIES or func.overloadpacket in _SIZE_QUERIES:
            return result
        if isinstance(result, torch.Tensor) and not schema.is_mutable and args and result is args[0]:
            return result

        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, tuple | list) else self._describe(value)

        arguments = [Argument(formal.name, frozen(arg)) for formal, arg in zip(schema.arguments, args, strict=False)]
        arguments += (Argument(name, frozen(arg), keyword=True) for name, arg in kwargs.items())
        returns = result if len(schema.returns) > 1 else (result,)[: len(schema.returns)]
        types = map_leaves(tuple(returns), lambda fake: None if fake is None else self.fakes.type_of(fake))
        node = self._template.graph.add(str(func), arguments, types)
        made = [fake for fake in leaves_of(tuple(returns)) if fake is not None]
        self._values.update((id(fake), (value, fake)) for value, fake in zip(node.results, made, strict=True))
        if not types or schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
            self._template.impure.add(node)
        return result

    def _is_private(self, fake: Any) -> bool:
        value = self._describe(fake)
        if type(value) is not Value or value.producer is None or effects.aliased_by(value.producer):
            return False
        return not any(value in effects.aliased_by(user) for user in value.uses)

    def _finish(self, result: Any) -> Template:
        """Drop the nodes whose results are never read."""
        template, returned = self._template, {leaf for leaf in leaves_of(result) if type(leaf) is Value}
        for node in reversed(template.graph.nodes()):
            is_read = any(value.uses or value in returned for value in node.results)
            if not (is_read or node in template.impure or node.op.startswith(_DEFINE_SIZES)):
                template.graph.remove(node)
        constants = {value: entry for value, entry in template.constants.items() if value.uses or value in returned}
        sizes = (size for node in template.graph for value in node.results for size in expressions_in(value.type))
        fresh = frozenset(symbol for size in sizes for symbol in size.symbols if _FRESH.fullmatch(symbol))
        return replace(template, constants=constants, result=result, fresh=fresh)
