"""Run the IR on the CPU, on weights that are mapped from the file when they are first used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from lowering.analysis.memory import Memory
from lowering.archive.blobs import Blob
from lowering.bridge import batching, higher_order, operators, stand_ins, tensors
from lowering.errors import CannotLower, Problem, first_line
from lowering.ir import acceptance, subgraphs, targets
from lowering.ir.graph import Arg, Graph, Node, Opaque, Operator, Value, op_of
from lowering.ir.ops import effects
from lowering.ir.program import USER_OUTPUT, InputKind, Program
from lowering.ir.types import Device, DType, Layout, MemoryFormat

Observer = Callable[[Value, Any], None]
_NOT_RUN = ("aten._print.default", "higher_order.print")


class RunError(CannotLower):
    """A node raised an error on these inputs, as a failed assert does."""


def check_inputs(program: Program, inputs: Sequence[Any]) -> None:
    if why := acceptance.misfit(program, tensors.types_of(dict(zip(program.user_inputs, inputs, strict=True)))):
        raise RunError(f"the program does not accept these inputs: {why}")


class RunResult(NamedTuple):
    outputs: list[Any]  # one for each of `program.user_outputs`
    mutated: dict[str, torch.Tensor]  # the final contents of the weights, by target, and inputs, by name, it wrote


class Values(dict[Value, Any]):
    """What each value holds. With a program, a weight is loaded when it is asked for."""

    def __init__(self, program: Program | None = None) -> None:
        self._program = program
        self.memory: dict[Blob, Any] = {}  # for weights that must alias each other

    def __missing__(self, value: Value) -> Any:
        assert self._program is not None, f"{value.name} has no value"
        if self._program.inputs[value].kind is InputKind.TOKEN:
            return torch.empty(0)
        data = self._program.data_of(value)
        self[value] = tensors.to_tensor(data, self.memory.get(data.blob))
        return self[value]


class Interpreter:
    """`overrides` stand in for ops, by name. `observe` sees each result as it is made.

    `device` stands in for each device that the graph names. The caller of `run_graph` puts the inputs there.
    """

    def __init__(
        self,
        overrides: Mapping[str, Callable[..., Any]] | None = None,
        observe: Observer | None = None,
        device: torch.device | str = "cpu",
    ):
        self._overrides = overrides or {}
        self._observe = observe
        self._device = torch.device(device)
        self._batching = batching.Batching()

    def run(self, program: Program, inputs: Sequence[Any]) -> RunResult:
        """`inputs` has one entry for each of `program.user_inputs`. They are written to if the program does so."""
        values = Values(program)
        values.update(zip(program.user_inputs, inputs, strict=True))
        written = [value for value in Memory.declared(program).inputs_written_in_place if value.is_tensor]
        for weight in filter(None, map(program.weight_of, written)):
            values.memory[weight.blob] = weight.blob.map()
        mutated = {program.inputs[value].target or value.name: values[value] for value in written}
        with torch.no_grad():
            results = self.run_graph(program.graph, values)
        specs = list(zip(program.outputs, results, strict=True))
        mutated |= {spec.target: result for spec, result in specs if spec.kind.endswith("_mutation")}
        return RunResult([result for spec, result in specs if spec.kind == USER_OUTPUT], mutated)

    def run_graph(self, graph: Graph, values: Values) -> list[Any]:
        """Each value is dropped after its last use."""
        nodes = graph.nodes()
        last_use = {value: node for node in (*nodes, graph.sink) for value in (*node.results, *node.operands)}
        with self._batching.balanced():
            for node in nodes:
                self.step(node, values)
                for value in (*node.operands, *node.results):
                    if last_use[value] is node:
                        values.pop(value, None)
        return [self._convert(output, values) for output in graph.outputs]

    def step(self, node: Node, values: Values) -> None:
        """Run one node, and add its results to `values`."""
        try:
            args = [self._convert(arg, values) for arg in node.args]
            kwargs = {name: self._convert(arg, values) for name, arg in node.kwargs.items()}
            if node.op in subgraphs.LOOPS:
                kwargs.pop(subgraphs.WRITTEN_POSITIONS, None)
            result = None if node.op in _NOT_RUN else self._function(node)(*args, **kwargs)
        except CannotLower as error:
            error.problems = error.problems or (Problem("it is needed here", node.site),)
            raise
        except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError, AssertionError) as error:
            cause = first_line(error)
            raise RunError(f"{node.site.op} failed", problems=[Problem(cause, node.site)]) from error
        if len(node.outputs) == 1:
            is_wrapped = isinstance(result, tuple | list) and type(node.outputs[0]) is not tuple
            self._assign(node.outputs[0], result[0] if is_wrapped and result else result, values)
        elif node.outputs:
            self._assign(node.outputs, result, values)

    def _function(self, node: Node) -> Any:
        if node.op in targets.VMAP:
            return self._batching.function(node.op)
        if self._batching.levels and node.op.startswith(targets.COLLECTIVES):
            raise CannotLower("a collective cannot be run inside torch.vmap")
        if node.op in self._overrides:
            return self._overrides[node.op]
        if node.op == effects.METADATA_ASSERT:
            return _assert_metadata
        return (
            higher_order.resolve(node, self._device.type)
            if node.op.startswith("higher_order.")
            else stand_ins.resolve(node.op)
        )

    def _assign(self, output: Arg, result: Any, values: Values) -> None:
        if type(output) is tuple:
            if len(output) != len(result):
                raise RunError(f"an op gave {len(result)} results where the graph has {len(output)}")
            for entry, item in zip(output, result, strict=True):
                self._assign(entry, item, values)
        elif type(output) is Value:
            values[output] = result
            if self._observe and not batching.is_batched(result):
                self._observe(output, result)

    def _call(self, graph: Graph, *args: Any) -> Any:
        values = Values()
        values.update(zip(graph.inputs, args, strict=True))
        results = self.run_graph(graph, values)
        return results[0] if graph.unknown.get("is_single_tensor_return") else tuple(results)

    def _convert(self, arg: Arg, values: Values) -> Any:
        arg_class = type(arg)
        if arg_class is Value:
            return values[arg]
        if arg_class is tuple:
            return [self._convert(item, values) for item in arg]
        if arg_class is dict:
            return {key: self._convert(item, values) for key, item in arg.items()}
        if arg_class is Graph:
            return partial(self._call, arg)
        if arg_class is Operator:
            return self._overrides.get(op_of(arg.target)) or operators.resolve(op_of(arg.target))
        if arg_class is Opaque:
            raise CannotLower("an argument is of a kind from a newer PyTorch")
        if arg_class is Device:
            return torch.device("meta") if arg.kind == "meta" else self._device
        return tensors.to_torch(arg) if arg_class in (DType, Layout, MemoryFormat) else arg


def _assert_metadata(a: torch.Tensor, size: Any = None, stride: Any = None, dtype: Any = None, **_: Any) -> None:
    """The device is left out, since a program for any device runs here on the CPU."""
    torch.ops.aten._assert_tensor_metadata(a, size, stride, dtype)
