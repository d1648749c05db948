"""`lowering.qparams`: the records of a node of an `ExportedProgram`, for the author of a back end."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary, ref

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.bridge import operators
from lowering.errors import BadInput, CannotLower, Problem, Site
from lowering.ir.codec import custom
from lowering.ir.codec.text import decode_float, reading
from lowering.ir.ops import families
from lowering.passes.qdq import records
from lowering.passes.qdq.params import Granularity
from lowering.passes.qdq.records import Record

Numbers = int | float | torch.Tensor | fx.Node


@dataclass(frozen=True, eq=False)
class QParams:
    """`real = (code - zero_point) * scale`. A node stands for numbers that are computed at run time."""

    dtype: torch.dtype
    scale: Numbers
    zero_point: Numbers
    quant_min: Numbers
    quant_max: Numbers
    granularity: Granularity
    axis: int | None
    block_size: tuple[int | None, ...] | None
    float_dtype: torch.dtype
    op: str
    selection: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # for `as_strided`, on a node's numbers
    dequantize: QParams | None = None  # in a chain, where the DQ disagrees with its Q


@dataclass(frozen=True, eq=False)
class Operand:
    """What a node reads: `source`, quantized and dequantized with each entry of `chain` in turn."""

    source: fx.Node
    chain: tuple[QParams, ...]
    params: QParams | None  # None if it reads the float value
    requantize: bool


@dataclass(frozen=True, eq=False)
class NodeQParams:
    outputs: tuple[QParams | None, ...] = ()  # one for each result
    inputs: Mapping[str, Operand] = field(default_factory=dict)  # by argument: "input", "tensors[1]"

    @property
    def output(self) -> QParams | None:
        """Of a node with one result."""
        if len(self.outputs) > 1:
            raise ValueError("the node has several results: use `outputs`, or ask about a getitem")
        return self.outputs[0] if self.outputs else None

    @property
    def requantize(self) -> dict[str, Operand]:
        return {key: operand for key, operand in self.inputs.items() if operand.requantize}


def qparams(program: ExportedProgram, node: fx.Node) -> NodeQParams:
    """The parameters of a node's results and operands, as the `qdq` pass recorded them.

    The node may be of the program's graph or of a subgraph. Raises `CannotLower` if the node or its
    operands are no longer those that the record was written for.
    """
    if not isinstance(program, ExportedProgram) or not isinstance(node, fx.Node):
        raise TypeError("expected an ExportedProgram and a node of its graph")
    if not (record := _record(program.graph_module)):
        raise BadInput("the program has no quantization records", hint="run the qdq pass last")
    if record.get("mode") == "broken":
        raise CannotLower("the graph changed after its Q/DQ nodes were folded, and their records were dropped")
    with reading(f"the quantization record of {node.name}"):
        return _Reader(program, node).read()


def _record(holder: fx.Node | fx.GraphModule) -> Record:
    return records.checked(holder.meta.get("custom", {}).get(custom.KEY, {}).get(records.KEY))


def _is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def _has_op(node: fx.Node, op: str) -> bool:
    """An operator's `__name__` is the end of its full name: "add.Tensor", or "cond"."""
    return f".{op}".endswith(f".{getattr(node.target, '__name__', '')}")


def _leaves(item: Any, path: tuple[int, ...] = ()) -> list[tuple[tuple[int, ...], Any]]:
    if isinstance(item, tuple | list):
        return [leaf for at, entry in enumerate(item) for leaf in _leaves(entry, (*path, at))]
    return [] if item is None else [(path, item)]


def _entry(node: fx.Node) -> Record | None:
    """The entry in `tensors` for a call or getitem that gives one value."""
    path: tuple[Any, ...] = ()
    parent: Any = node
    while _is_getitem(parent):
        parent, path = parent.args[0], (parent.args[1], *path)
    record, places = _record(parent), [place for place, _ in _leaves(parent.meta.get("val"))]
    if not record or not _has_op(parent, record["op"]) or path not in places or len(places) != len(record["tensors"]):
        return None
    entry: Record = record["tensors"][places.index(path)]
    return entry


class _Index:
    """A graph's values by the names that they had when the records were written. It holds no node alive."""

    def __init__(self, program: ExportedProgram, graph: fx.Graph) -> None:
        self.record = _record(program.graph_module) if graph is program.graph else {}
        self.nodes: dict[str, ReferenceType[fx.Node]] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                self.nodes[node.name] = ref(node)
            elif node.op == "call_function":
                self.record = self.record or records.checked(_record(node).get("graph"))
                if entry := _entry(node):
                    self.nodes[entry["name"]] = ref(node)
        self.inputs = {entry["name"]: entry for entry in self.record.get("tensors", ())}


_INDEXES: WeakKeyDictionary[fx.Graph, _Index] = WeakKeyDictionary()


class _Reader:
    def __init__(self, program: ExportedProgram, node: fx.Node) -> None:
        self._program, self._node = program, node
        if node.graph not in _INDEXES:
            modules = (module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
            if not any(module.graph is node.graph for module in modules):
                raise BadInput(f"{node.name} is not a node of this program", hint="take it from `program.graph`")
            _INDEXES[node.graph] = _Index(program, node.graph)
        self._index = _INDEXES[node.graph]

    def _stale(self, reason: str) -> CannotLower:
        problem = Problem(reason, Site(self._node.name, str(self._node.target)))
        return CannotLower("the graph changed under a quantization record", problems=[problem], hint="run qdq last")

    def read(self) -> NodeQParams:
        node = self._node
        if node.op == "placeholder":
            entry = self._index.inputs.get(node.name)
            return NodeQParams((entry and self._tensor(entry, node.meta.get("val")),))
        if node.op == "output":
            return NodeQParams((), self._operands(self._index.record.get("edges", {})))
        values = [value for _, value in _leaves(node.meta.get("val"))]
        if node.op != "call_function" or not (record := _record(node)):
            return NodeQParams((None,) * len(values))
        if _is_getitem(node):
            if not (entry := _entry(node)):
                raise self._stale("it is not a result that was recorded")
            return NodeQParams((self._tensor(entry, values[0]),))
        if not _has_op(node, record["op"]) or len(values) != len(record["tensors"]):
            raise self._stale(f"the record is that of {record['op']}")
        return NodeQParams(tuple(map(self._tensor, record["tensors"], values)), self._operands(record["edges"]))

    def _tensor(self, entry: Record, value: Any) -> QParams | None:
        if entry["params"] is None:
            return None
        shape = [size if isinstance(size, int) else None for size in getattr(value, "shape", ())]
        if len(shape) != len(entry["shape"]) or any(
            b not in (a, None) for a, b in zip(shape, entry["shape"], strict=True)
        ):
            raise self._stale(f"the record is for the shape {entry['shape']}")
        return self._params(entry["params"], entry["shape"])

    def _operands(self, edges: Record) -> dict[str, Operand]:
        arguments, operands = dict(_slots(self._node)) if edges else {}, {}
        for key, edge in edges.items():
            source, reached = self._find(edge["source"]), arguments.get(key)
            while reached is not source:
                if reached is None or not _leads_on(reached):
                    raise self._stale(f"its argument {key} no longer comes from {source.name}")
                reached = reached.all_input_nodes[0]
            shape = source.meta["val"].shape
            chain = tuple(self._params(step, shape) for step in edge["chain"])
            params = (
                (chain[-1].dequantize or chain[-1]) if chain else edge["params"] and self._params(edge["params"], shape)
            )
            operands[key] = Operand(source, chain, params, edge["requantize"])
        return operands

    def _find(self, reference: Record) -> fx.Node:
        (name,) = reference.values()
        if name not in self._index.nodes or (node := self._index.nodes[name]()) is None:
            raise self._stale(f"the value {name} is gone")
        return node

    def _params(self, entry: Record, shape: Any) -> QParams:
        chosen, block = entry.get("selection"), entry.get("block_size")
        selection = chosen and (tuple(chosen["sizes"]), tuple(chosen["strides"]), chosen["offset"])

        def numbers(raw: Any, *, per_block: bool = True) -> Any:
            if type(raw) is not dict:
                return decode_float(raw) if type(raw) is str else raw
            if "weight" not in raw:
                return self._find(raw["value"])
            flat = self._weight(raw["weight"]).detach().flatten().contiguous()
            if per_block and selection:
                flat = flat.as_strided(*selection[:2], int(flat.storage_offset()) + selection[2]).flatten()
            if not per_block or not block:
                return flat.item()
            if entry["granularity"] == "channel":
                return flat
            counts = [int(size) // length if length else 1 for size, length in zip(shape, block, strict=True)]
            return flat.reshape(counts)

        scale, zero_point = numbers(entry["scale"]), numbers(entry["zero_point"])
        return QParams(
            _dtype(entry["dtype"]),
            scale,
            zero_point,
            numbers(entry["quant_min"], per_block=False),
            numbers(entry["quant_max"], per_block=False),
            entry["granularity"],
            entry.get("axis"),
            block and tuple(block),
            _dtype(entry["float_dtype"]),
            entry["op"],
            selection if isinstance(scale, fx.Node) or isinstance(zero_point, fx.Node) else None,
            self._params(entry["dequantize"], shape) if "dequantize" in entry else None,
        )

    def _weight(self, target: str) -> torch.Tensor:
        tensor = self._program.state_dict.get(target, self._program.constants.get(target))
        if not isinstance(tensor, torch.Tensor):
            raise self._stale(f"the weight {target} is gone")
        return tensor


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name[:40]} is not a dtype")
    return dtype


def _leads_on(node: fx.Node) -> bool:
    """Whether the node is a Q, a DQ, or a copy that stands in for one."""
    record = _record(node)
    return bool(record) and _has_op(node, record["op"]) and (record["op"] in families.QDQ or "stand_in" in record)


def _slots(node: fx.Node) -> list[tuple[str, fx.Node]]:
    """The counterpart of `analysis.slots`."""
    args: Any = node.args[0] if node.op == "output" else node.args
    args = args if isinstance(args, tuple | list) else [args]
    target: Any = node.target
    is_operator = node.op != "output" and not _record(node)["op"].startswith("higher_order.")
    schema = operators.schema_of(target) if is_operator else None
    names = [argument.name for argument in schema.arguments] if schema is not None else map(str, range(len(args)))
    pending, found = [*zip(names, args, strict=False), *node.kwargs.items()], []
    while pending:
        key, arg = pending.pop()
        if isinstance(arg, fx.Node):
            found.append((key, arg))
        elif isinstance(arg, tuple | list | dict):
            pending += (
                (f"{key}[{at}]", item) for at, item in (arg.items() if isinstance(arg, dict) else enumerate(arg))
            )
    return found
