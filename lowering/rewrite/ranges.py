"""Bounds on the elements of tensors, from constants, sizes and what is assumed of the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, reduce
from typing import NamedTuple

import torch

from lowering.analysis.memory import Memory
from lowering.bridge import tensors
from lowering.ir import subgraphs
from lowering.ir.expressions import Apply, Expr, Sym, Symbol
from lowering.ir.graph import Arg, Node, Value, values_in
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import aten
from lowering.ir.program import Data, Program
from lowering.ir.types import FLOATING, DType, LiteralType, ScalarType

_MOST_FLOAT_BYTES = 1 << 16  # of a floating weight that is read for its bounds


class Range(NamedTuple):
    """Inclusive. NaN is left out of account, since no integer is made of it with a defined result."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def holds(self, other: Range) -> bool:
        return self.low <= other.low and other.high <= self.high


ANY, ZERO, ONE = Range(-math.inf, math.inf), Range(0, 0), Range(1, 1)


@cache
def range_of_dtype(dtype: DType) -> Range:
    if dtype is DType.bool:
        return Range(0, 1)
    if "int" not in dtype.name:
        return ANY
    limits = torch.iinfo(tensors.to_torch(dtype))
    return Range(limits.min, limits.max)


def range_of_data(data: Data) -> Range:
    if not data.type.numel:
        return ZERO
    elements = tensors.to_tensor(data)
    return _span([elements.min().item(), elements.max().item()])


def _span(numbers: list[float]) -> Range:
    return ANY if any(number != number for number in numbers) else Range(min(numbers), max(numbers))


def _join(ranges: Iterable[Range]) -> Range:
    return _span([end for bounds in ranges for end in bounds] or [0])


def _add(a: Range, b: Range) -> Range:
    return _span([a.low + b.low, a.high + b.high])


def _negate(a: Range) -> Range:
    return Range(-a.high, -a.low)


def _multiply(a: Range, b: Range) -> Range:
    return _span([x * y if x and y else 0 for x in a for y in b])


def _divide(a: Range, b: Range) -> Range:
    return ANY if b.low <= 0 <= b.high else _span([x / y for x in a for y in b])


def _round(a: Range) -> Range:
    """Whichever way it rounds."""
    return Range(*(end if math.isinf(end) else to(end) for end, to in zip(a, (math.floor, math.ceil), strict=True)))


def _divide_whole(a: Range, b: Range) -> Range:
    return Range(-a.magnitude, a.magnitude) if b.holds(ZERO) else _round(_divide(a, b))


def _remainder(a: Range, b: Range) -> Range:
    return Range(min(b.low, 0), max(b.high, 0))


def _power(a: Range, b: Range) -> Range:
    if b.low < 0 or b.high * math.log2(max(a.magnitude, 2)) > 128:
        return ANY
    most = max(a.magnitude, 1) ** b.high
    return Range(0 if a.low >= 0 else -most, most)


def _combine_bits(a: Range, b: Range) -> Range:
    bits = int(max(a.high, b.high, -a.low - 1, -b.low - 1, 0)).bit_length()
    return Range(0 if min(a.low, b.low) >= 0 else -(2**bits), 2**bits - 1)


def _mask_bits(a: Range, b: Range) -> Range:
    masks = [bounds.high for bounds in (a, b) if bounds.low >= 0]
    return Range(0, min(masks)) if masks else _combine_bits(a, b)


def _larger(a: Range, b: Range) -> Range:
    return Range(max(a.low, b.low), max(a.high, b.high))


def _smaller(a: Range, b: Range) -> Range:
    return Range(min(a.low, b.low), min(a.high, b.high))


def _by_packet(table: Mapping[str, Callable[..., Range]]) -> dict[str, Callable[..., Range]]:
    return {packet: function for names, function in table.items() for packet in aten(names)}


_UNARY = _by_packet({
    "neg": _negate,
    "abs": lambda a: Range(0, a.magnitude),
    "relu": lambda a: _larger(a, ZERO),
    "square": lambda a: _multiply(a, a),
    "bitwise_not __invert__": lambda a: Range(-a.high - 1, -a.low - 1),
    "floor ceil trunc": _round,
    "sign sgn sin cos tanh erf": lambda a: Range(-1, 1),
    "sigmoid softmax _softmax rand rand_like eye one_hot ones ones_like new_ones": lambda a: Range(0, 1),
    "zeros zeros_like new_zeros empty empty_like new_empty empty_strided": lambda a: ZERO,
    "amax amin max min aminmax sort topk kthvalue median mode cummax cummin repeat_interleave": lambda a: a,
})  # fmt: skip
_BINARY = _by_packet({
    "add": _add,
    "sub": lambda a, b: _add(a, _negate(b)),
    "rsub": lambda a, b: _add(b, _negate(a)),
    "mul": _multiply,
    "floor_divide": _divide_whole,
    "remainder": _remainder,
    "fmod": lambda a, b: Range(-b.magnitude, b.magnitude),
    "pow": _power,
    "maximum max clamp_min": _larger,
    "minimum min clamp_max": _smaller,
    "bitwise_and __and__": _mask_bits,
    "bitwise_or __or__ bitwise_xor __xor__": _combine_bits,
    "bitwise_left_shift __lshift__": lambda a, b: _multiply(a, _power(Range(2, 2), b)),
    "bitwise_right_shift __rshift__": lambda a, b: _join([a, ZERO]),
    "copy fill": lambda a, b: b,
})  # fmt: skip
_SYMBOLIC: dict[str, Callable[[Range, Range], Range]] = {
    "Add": _add, "Mul": _multiply, "Max": _larger, "Min": _smaller, "Mod": _remainder, "PythonMod": _remainder,
    "Pow": _power, "PowByNatural": _power, **dict.fromkeys(["FloorDiv", "CleanDiv", "CeilDiv"], _divide_whole),
}  # fmt: skip
# The arguments from which the elements of a result come, for ops that compute none.
_ELEMENTS = ("self", "input", "other", "tensors", "weight", "src", "source", "values", "value", "fill_value", "s")
_FILLS = aten("full full_like new_full scalar_tensor")
_PLACES = aten("argmax argmin argsort nonzero nonzero_static argwhere count_nonzero bincount histc")
_WITH_PLACES = aten("""
    max min sort topk kthvalue median nanmedian mode cummax cummin max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
""")
_ACCUMULATING = aten("scatter_add index_add index_put scatter_reduce")


class Ranges:
    """`assumed` bounds user inputs, and `most_size` each dynamic size."""

    def __init__(self, program: Program, assumed: Mapping[Value, Range], most_size: int) -> None:
        self._program, self._known, self._most_size = program, dict(assumed), most_size
        self._memory = Memory.declared(program)
        self._written = {spec.target for spec in program.outputs}
        self.capped: set[str] = set()  # the symbols that `most_size` has bounded

    def of(self, arg: Arg) -> Range:
        """Of a value, a number, a size, or a tuple of these."""
        if type(arg) is tuple:
            return _join(map(self.of, arg))
        if isinstance(arg, Sym):
            return self._of_expression(arg.tree)
        if type(arg) is not Value:
            return _span([arg]) if isinstance(arg, int | float) else ZERO if arg is None else ANY
        pending = [arg]
        while pending:  # in place of a recursion along the graph
            if unknown := [source for source in self._find_sources(pending[-1]) if source not in self._known]:
                pending += unknown
            elif (value := pending.pop()) not in self._known:
                self._known[value] = self._compute(value)
        return self._known[arg]

    def _find_sources(self, value: Value) -> list[Value]:
        node = value.producer
        if value in self._known or node is None or not value.is_tensor or value.tensor.dtype is DType.bool:
            return []
        is_followed = node.packet in _UNARY or node.packet in _BINARY or node.packet in families.MOVES
        return list(node.operands) if is_followed or value.tensor.dtype not in FLOATING else []

    def _compute(self, value: Value) -> Range:
        if not value.is_tensor:
            return self.of(value.type.value) if isinstance(value.type, ScalarType | LiteralType) else ANY
        dtype, node = value.tensor.dtype, value.producer
        if dtype is DType.bool or value.is_complex or self._memory.is_written(value):
            return range_of_dtype(dtype)
        found = self._of_input(value) if node is None else self._of_result(node, value)
        if dtype in FLOATING:
            return _allow_for_rounding(found, torch.finfo(tensors.to_torch(dtype)))
        return _round(found) if range_of_dtype(dtype).holds(found) else range_of_dtype(dtype)

    def _of_input(self, value: Value) -> Range:
        if (owner := value.graph.owner) is not None:
            position, passed = value.graph.inputs.index(value), subgraphs.passed_by(owner)
            return self.of(passed[position]) if subgraphs.first_invariant(owner) <= position < len(passed) else ANY
        weight = self._program.weight_of(value)
        if weight is None or weight.data is None or self._program.inputs[value].target in self._written:
            return ANY
        is_read = value.tensor.dtype in (DType.int64, DType.int32) or (
            value.tensor.dtype in (DType.float32, DType.float64) and value.tensor.nbytes <= _MOST_FLOAT_BYTES
        )
        return range_of_data(weight.data) if is_read else ANY

    def _of_result(self, node: Node, value: Value) -> Range:
        if node.op == "higher_order.cond" or node.op in subgraphs.WRAPPERS:
            return self.of(tuple(body.outputs[leaves_of(node.outputs).index(value)] for body in node.subgraphs))
        if not node.op.startswith("aten.") or node.op in families.BITCASTS or effects.written_by(node):
            return ANY
        packet, given = node.packet, node.all_arguments()
        first = given.get("self", given.get("input"))
        if (packet in _PLACES and given.get("weights") is None) or (
            packet in _WITH_PLACES and value is not node.results[0]
        ):
            dim = given.get("dim") if packet != "aten.count_nonzero" else None
            return Range(0, self._count(first, dim).high)
        if packet in ("aten.bucketize", "aten.searchsorted"):
            return Range(0, self._count(given.get("boundaries", given.get("sorted_sequence")), -1).high)
        if packet in _ACCUMULATING and given.get("accumulate", True) and given.get("reduce", "sum") == "sum":
            added = given.get("src", given.get("source", given.get("values")))
            terms = _multiply(self.of(added), self.of(given.get("alpha", 1)))
            indices = values_in(given.get("index", given.get("indices")))
            count = reduce(_multiply, (self._count(index, None) for index in indices), ONE)
            return _add(self.of(first), _multiply(terms, Range(0, count.high)))
        if packet in _FILLS:
            return self.of(given.get("fill_value", given.get("s")))
        if packet in families.CASTS or packet == "aten.type_as":
            return self.of(first)
        if (packet in families.MOVES and not given.get("reduce")) or given.get("reduce") in ("amax", "amin"):
            zero = (0,) if packet in ("aten.tril", "aten.triu") else ()
            return self.of((*(given[name] for name in _ELEMENTS if name in given), *zero))
        return self._of_arithmetic(node, given)

    def _of_arithmetic(self, node: Node, given: dict[str, Arg]) -> Range:
        packet, first = node.packet, given.get("self")
        second = next(
            (given[name] for name in ("other", "exponent", "min", "max", "src", "value") if name in given), None
        )
        if packet in ("aten.clamp", "aten.clip"):
            low, high = (self.of(end if given[name] is None else given[name]) for name, end in _OPEN_ENDS)
            return _smaller(_larger(self.of(first), low), high)
        if packet == "aten.div":
            is_whole = node.result.tensor.dtype not in FLOATING
            quotient = (_divide_whole if is_whole else _divide)(self.of(first), self.of(second))
            return _round(quotient) if given.get("rounding_mode") else quotient
        if packet in _BINARY and second is not None:
            a, b, alpha = self.of(first), self.of(second), self.of(given.get("alpha", 1))
            return _BINARY[packet](*((_multiply(a, alpha), b) if packet == "aten.rsub" else (a, _multiply(b, alpha))))
        if node.op == "aten.repeat_interleave.Tensor":
            return Range(0, self._count(given["repeats"], None).high)
        if packet in _UNARY or node.op == "aten.round.default":
            return _UNARY.get(packet, _round)(self.of(first))
        if packet in ("aten.arange", "aten.linspace", "aten.randint", "aten.randperm"):
            return self.of(tuple(given.get(name) for name in ("start", "end", "low", "high", "n")))
        if packet in ("aten.tril_indices", "aten.triu_indices"):
            return self.of((0, given["row"], given["col"]))
        if packet in ("aten.sum", "aten.cumsum"):
            return _multiply(_round(self.of(first)), Range(0, self._count(first, given.get("dim")).high))
        if packet in ("aten.prod", "aten.cumprod"):
            return _power(self.of(first), self._count(first, given.get("dim")))
        if packet in ("aten.matmul", "aten.mm", "aten.bmm", "aten.dot", "aten.mv"):
            return _multiply(_multiply(*map(self.of, node.args[:2])), Range(0, self._count(first, -1).high))
        return ANY

    def _count(self, value: Arg, dim: int | tuple[int, ...] | None) -> Range:
        """How many elements lie along these axes, or in all."""
        shape = value.tensor.shape
        sizes = [shape[axis] for axis in leaves_of(dim)] if shape and dim not in (None, ()) else shape
        return reduce(_multiply, map(self.of, sizes), ONE)

    def _of_expression(self, tree: Expr) -> Range:
        if isinstance(tree, Symbol):
            if tree.name.startswith("z"):  # a float
                return ANY
            low, high = self._program.ranges.get(tree.name, (None, None))
            if tree.name.startswith("s") and (high is None or high > self._most_size):
                self.capped.add(tree.name)
                return Range(0, self._most_size)
            return Range(-math.inf if low is None else min(low, 0), math.inf if high is None else high)
        if isinstance(tree, Apply):
            function = _SYMBOLIC.get(tree.function)
            return reduce(function, map(self._of_expression, tree.args)) if function else ANY
        return self.of(tree)


_OPEN_ENDS = (("min", -math.inf), ("max", math.inf))


def _allow_for_rounding(bounds: Range, limits: torch.finfo) -> Range:
    low, high = _multiply(bounds, Range(1 - limits.eps, 1 + limits.eps))
    return Range(low if low > -limits.max else -math.inf, high if high < limits.max else math.inf)
