"""Which nodes read a tensor's contents to decide a size or a Python number, and which can be computed now."""

from __future__ import annotations

from collections.abc import Iterable

from lowering.analysis.memory import Memory
from lowering.ir import subgraphs
from lowering.ir.graph import Graph, Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.ir.types import DType

_ALWAYS = frozenset(
    f"aten.{name}"
    for name in """
        item _local_scalar_dense is_nonzero equal allclose nonzero nonzero_numpy argwhere masked_select bincount
        _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
    """.split()
)
_BY_OVERLOAD = ("aten.where.default", "aten.tensor_split.tensor_indices_or_sections")
_REPEATS = ("aten.repeat_interleave.Tensor", "aten.repeat_interleave.self_Tensor")
_SELECTIONS = ("aten.index.Tensor", "aten.masked_select.default", "aten.repeat_interleave.self_Tensor")


def is_mask(index: object) -> bool:
    return type(index) is Value and index.is_tensor and index.tensor.dtype in (DType.bool, DType.uint8)


def is_data_dependent(node: Node) -> bool:
    if node.op in _REPEATS:
        return node.arg("output_size", None) is None
    if node.op == "aten.index.Tensor":
        return any(map(is_mask, values_in(node.arg(1))))
    if node.op == "aten.one_hot.default":
        return bool(node.arg("num_classes", -1) == -1)
    return node.packet in _ALWAYS or node.op in _BY_OVERLOAD


def data_dependent_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.walk() if is_data_dependent(node)]


def foldable_nodes(program: Program, bound: Iterable[Value] = ()) -> set[Node]:
    """Those that follow from the weights, literals and these inputs, and those that select by such a value.

    It is a forecast of folding, and computes nothing.
    """
    memory, found = Memory.declared(program), set[Node]()
    state = memory.written_inputs()
    known = {value for value in program.weight_inputs if (weight := program.weight_of(value)) and weight.data}
    known = known.union(bound) - state
    spoilt: set[Value] = set()  # the memory that something unknown was written to

    def is_known(value: Value) -> bool:
        return value in known and memory.group(value) not in spoilt

    for node in program.graph.walk():
        if node.op in subgraphs.WRAPPERS:
            known.update(inner for inner, outer in subgraphs.bindings(node) if outer in known)
        elif _is_repeatable(node) and all(map(is_known, node.operands)):
            found.add(node)
            known.update(node.results)
            owner = node.graph.owner if node.graph else None
            if owner and owner.op in subgraphs.WRAPPERS:
                pairs = zip(owner.subgraphs[0].outputs, owner.outputs, strict=False)
                known.update(outer for inner, outer in pairs if inner in node.results)
        elif node.op in _SELECTIONS and is_data_dependent(node) and all(map(is_known, node.operands[1:])):
            found.add(node)
        elif effects.is_known(node):
            spoilt.update(map(memory.group, effects.written_by(node)))
    return found


def _is_repeatable(node: Node) -> bool:
    """Quantization is, but stays for the back end to see."""
    return effects.is_known(node) and "quantize" not in node.op and not effects.is_random(node)
