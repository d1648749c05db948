"""The same op in a plainer form: what PyTorch does to operands by itself is spelt out.

Most go before an op's own rules, since they keep the op whole. The driver takes one only if it meets the objection.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.makers import find_unexpanded_mask
from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import constant
from lowering.ir import ops
from lowering.ir.graph import Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.ops.families import aten
from lowering.ir.types import FLOATING
from lowering.rewrite.catalogue import general
from lowering.rewrite.catalogue.ranks import Arguments, is_elementwise
from lowering.rewrite.catalogue.views import Shape, has_shape, reshaped
from lowering.rewrite.rules import Match, adjustment, match_of, require

HALVES = (torch.float16, torch.bfloat16)
COMPARISONS = aten("eq ne lt le gt ge greater greater_equal less less_equal not_equal")
_LOGICAL = aten("logical_and logical_or logical_xor logical_not")
_PROMOTING = COMPARISONS | aten("""
    add sub rsub mul div true_divide floor_divide remainder fmod pow atan2 maximum minimum max min fmax fmin clamp clip
    clamp_min clamp_max where bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__ hypot copysign xlogy logaddexp
    addcmul addcdiv multiply divide subtract
""")
_ARITHMETIC = aten("add sub mul div")
_CASTING_FIRST = aten("sum nansum mean prod cumsum cumprod softmax log_softmax")
_OPERANDS = ("self", "other", "exponent", "min", "max", "tensor1", "tensor2")
_TAKE_SCALAR_AS_ROW = _CASTING_FIRST | aten("""
    _softmax _log_softmax amax amin max min argmax argmin any all logsumexp var std sort topk cummax cummin flip
    index_select gather scatter scatter_add embedding
""")
_OVER_NOTHING = {
    **dict.fromkeys(aten("sum nansum any count_nonzero mm bmm matmul dot mv"), 0),
    **dict.fromkeys(aten("prod all"), 1),
    "aten.mean": float("nan"),
}


def fits(number: Any, dtype: torch.dtype) -> bool:
    """Whether a number is in the range of a dtype, if that holds integers."""
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.int64 or isinstance(number, bool):
        return True
    if not isinstance(number, int | float):  # a size
        return dtype == torch.int32
    return dtype != torch.bool and torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _find_operands(node: Node) -> dict[str, Any]:
    return {name: arg for name, arg in node.all_arguments().items() if name in _OPERANDS and arg is not None}


def _is_tensor(arg: Any) -> bool:
    return type(arg) is Value and arg.is_tensor


def _is_promoting(node: Node) -> bool:
    return node.packet in _PROMOTING and is_elementwise(node)


def _find_common_dtype(op: str, given: Arguments, result: torch.dtype) -> torch.dtype:
    """Half precision meets a number, or a wider 0-d tensor, in float32: the number may be beyond its range."""
    packet = op.rpartition(".")[0]
    if packet in COMPARISONS:
        return torch.result_type(given["self"], given["other"])
    return torch.float32 if result in HALVES else result


def as_filled(shapes: Sequence[Shape], number: float, dtypes: Sequence[torch.dtype], device: Any) -> list[Tensor]:
    return [torch.full(shape, number, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)]


def as_stored_empty(shape: Shape, dtype: torch.dtype, device: Any) -> Tensor:
    return constant("empty", _make_empty, tuple(shape), dtype, device=device)


def _make_empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


@general(order=-15)
def fill_where_empty(node: Node, memory: Memory) -> Match | None:
    """A result with no elements, or one that follows from no elements, needs no operand."""
    types = [value.tensor for value in node.results if value.is_tensor]
    if not any(value.is_tensor and 0 in value.tensor.shape for value in (*node.operands, *node.results)):
        return None
    if not effects.is_pure(node) or node.subgraphs or len(types) != len(node.results):
        return None
    if all(0 in result.shape for result in types):
        if not node.operands and types[0].is_static:
            return match_of(as_stored_empty, node, (types[0].shape, types[0].dtype, types[0].device), {})
        number = 0
    elif node.packet in ("aten.constant_pad_nd", "aten.pad"):
        number = node.arg("value") or 0
    elif node.packet in _OVER_NOTHING:
        number = _OVER_NOTHING[node.packet]  # type: ignore[assignment]
    else:
        return None
    shapes, dtypes = tuple(result.shape for result in types), tuple(result.dtype for result in types)
    return match_of(as_filled, node, (shapes, number, dtypes, types[0].device), {})


def with_explicit_casts(op: str, given: Arguments, result: torch.dtype) -> Any:
    packet = op.rpartition(".")[0]
    if packet in _CASTING_FIRST:
        dtype = None if result.is_floating_point or result == torch.int64 else result
        return operators.call(op, (), given | {"self": given["self"].to(result), "dtype": dtype})
    common = torch.bool if packet in _LOGICAL else _find_common_dtype(op, given, result)
    for name in given.keys() & _OPERANDS:
        if type(given[name]) in (int, bool) and common.is_floating_point:
            given[name] = float(given[name])
    casts = {name: x.to(common) for name, x in given.items() if name in _OPERANDS and isinstance(x, Tensor)}
    return operators.call(op, (), given | casts)


@general(order=-9)
def promote(node: Node, memory: Memory) -> Match | None:
    operands = _find_operands(node)
    dtypes = {arg.tensor.dtype for arg in operands.values() if _is_tensor(arg)}
    if not dtypes or len(node.results) != 1 or not node.result.is_tensor or effects.written_by(node):
        return None
    result = node.result.tensor.dtype
    if node.packet in _CASTING_FIRST:
        is_implicit = dtypes != {result} or node.arg("dtype", None) is not None
    elif _is_promoting(node):
        is_implicit = len(dtypes) > 1 or not all(map(_is_tensor, operands.values())) or dtypes != {result}
    else:  # such as the sine of an integer
        schema = ops.schema(node.op)
        is_unary = schema is not None and "pointwise" in schema.tags and len(node.operands) == 1
        is_implicit = node.packet in _LOGICAL or (is_unary and result in FLOATING and not node.operands[0].is_complex)
        is_implicit = is_implicit and dtypes != {result}
    return adjustment(with_explicit_casts, node, result) if is_implicit else None


def with_alpha_applied(op: str, given: Arguments, result: torch.dtype) -> Any:
    require(result != torch.bool, "")
    common, name = _find_common_dtype(op, given, result), "self" if op.startswith("aten.rsub") else "other"
    given = {key: arg.to(common) if isinstance(arg, Tensor) else arg for key, arg in given.items()}
    alpha = given.pop("alpha")
    return operators.call(op, (), given | {name: given[name] * alpha})


@general(order=-8)
def apply_alpha(node: Node, memory: Memory) -> Match | None:
    if node.packet not in ("aten.add", "aten.sub", "aten.rsub") or node.arg("alpha", 1) == 1 or not _is_promoting(node):
        return None
    return adjustment(with_alpha_applied, node, node.result.tensor.dtype)


def _find_overload(node: Node, types: dict[str, str]) -> str | None:
    """The overload of the node's packet that has its parameters, and gives these of them these types."""
    names = list(node.all_arguments())
    for schema in ops.overloads(node.packet):
        if list(schema.parameters) == names and not schema.is_mutable:
            if all(schema.parameters[name].type.rstrip("?") == wanted for name, wanted in types.items()):
                return schema.op
    return None


def with_numbers_as_tensors(op: str, given: Arguments, overload: str, result: torch.dtype, device: Any) -> Any:
    common = _find_common_dtype(op, given, result)
    for name in _OPERANDS:
        if isinstance(arg := given.get(name), Tensor):
            given[name] = arg.to(common)
        elif arg is not None:
            require(fits(arg, common), f"{arg} is beyond the range of {common}")
            require(
                not op.startswith("aten.pow") or name == "self" or arg not in (0.5, -0.5), ""
            )  # roots, unlike at -inf
            is_huge = isinstance(arg, float) and common.is_floating_point and abs(arg) > torch.finfo(common).max
            given[name] = torch.full((), arg * float("inf") if is_huge else arg, dtype=common, device=device)
    return operators.call(overload, (), given)


@general(order=15)
def make_numbers_tensors(node: Node, memory: Memory) -> Match | None:
    operands = _find_operands(node)
    if not _is_promoting(node) or all(map(_is_tensor, operands.values())):
        return None
    overload, result = _find_overload(node, dict.fromkeys(operands, "Tensor")), node.result.tensor
    return adjustment(with_numbers_as_tensors, node, overload, result.dtype, result.device) if overload else None


def with_number_as_vector(op: str, given: Arguments, result: torch.dtype) -> Any:
    x, number = given["self"].to(torch.float32 if result in HALVES else result), given["other"] * given.get("alpha", 1)
    vector = torch.full((1,), -number if op.startswith("aten.sub") else number, dtype=x.dtype, device=x.device)
    return reshaped(reshaped(x, x.shape or [1]) + vector, x.shape)


@general(order=14)
def add_numbers_as_vectors(node: Node, memory: Memory) -> Match | None:
    """An optimizer that takes an epsilon for zero looks only at numbers and 0-d tensors."""
    if node.packet not in ("aten.add", "aten.sub") or not _is_promoting(node) or not _is_tensor(node.arg("self")):
        return None
    is_epsilon = type(number := node.arg("other")) is float and 0 < abs(number) < 1e-7
    return adjustment(with_number_as_vector, node, node.result.tensor.dtype) if is_epsilon else None


def with_subtrahend_negated(op: str, given: Arguments, result: torch.dtype) -> Any:
    first, second = (given["other"], given["self"]) if op.startswith("aten.rsub") else (given["self"], given["other"])
    require(isinstance(second, Tensor) and second.dtype == result and given.get("alpha", 1) == 1, "")
    return second.neg() + first


@general(order=13)
def add_the_negation(node: Node, memory: Memory) -> Match | None:
    """A sum stays right where an optimizer swaps its operands."""
    if node.packet not in ("aten.sub", "aten.rsub") or not is_elementwise(node):
        return None
    return adjustment(with_subtrahend_negated, node, node.result.tensor.dtype)


def as_scalar_overload(op: str, given: Arguments, overload: str) -> Any:
    return operators.call(overload, (), given)


@general(order=16)
def take_scalar_overload(node: Node, memory: Memory) -> Match | None:
    types = {name: "Tensor" if _is_tensor(arg) else "Scalar" for name, arg in _find_operands(node).items()}
    overload = _find_overload(node, types) if _is_promoting(node) else None
    return adjustment(as_scalar_overload, node, overload) if overload not in (None, node.op) else None


def with_positive_dims(op: str, given: Arguments, changes: Arguments) -> Any:
    return operators.call(op, (), given | changes)


@general(order=-7)
def count_dims_from_the_front(node: Node, memory: Memory) -> Match | None:
    tensors = [value for value in node.operands if value.is_tensor]
    if not tensors or not node.op.startswith("aten.") or effects.written_by(node):
        return None
    adds_axis = node.packet in ("aten.unsqueeze", "aten.unsqueeze_copy", "aten.stack", "aten.diag_embed")
    if node.packet in ("aten.cross", "aten.linalg_cross", "aten.cosine_similarity", "aten.linalg_vecdot", "aten.cat"):
        if len({value.tensor.rank for value in tensors}) > 1:  # the dim counts in the operands once broadcast
            return None
    rank, changes = max((node.result if adds_axis else tensors[0]).tensor.rank, 1), {}
    for name, arg in node.all_arguments().items():
        dims = list(leaves_of(arg)) if name in ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim") else []
        if all(type(dim) is int for dim in dims) and any(dim < 0 for dim in dims):
            changes[name] = arg % rank if type(arg) is int else tuple(dim % rank for dim in dims)
    return adjustment(with_positive_dims, node, changes) if changes else None


def with_operands_broadcast(op: str, given: Arguments, shape: Shape, expands: bool) -> Any:
    for name, x in given.items():
        if isinstance(x, Tensor) and not (name == "value" and not x.dim()):
            x = reshaped(x, [*[1] * (len(shape) - x.dim()), *x.shape])
            given[name] = x.expand(list(shape)) if expands and not has_shape(x, shape) else x
    return operators.call(op, (), given)


def _match_broadcast(node: Node, *, expands: bool) -> Match | None:
    if not is_elementwise(node) or not node.op.startswith("aten.") or not node.results[0].is_tensor:
        return None
    shape, types = node.results[0].tensor.shape, [value.tensor for value in node.operands if value.is_tensor]
    dtypes = {arg.tensor.dtype for arg in _find_operands(node).values() if _is_tensor(arg)}
    if len(dtypes) > 1 or all(other.shape == shape if expands else other.rank == len(shape) for other in types):
        return None  # with more axes, a 0-d operand would have another say in the result's dtype
    return adjustment(with_operands_broadcast, node, shape, expands)


@general(order=-6)
def align_ranks(node: Node, memory: Memory) -> Match | None:
    return _match_broadcast(node, expands=False)


def with_operand_expanded(op: str, given: Arguments, name: str, shape: Shape) -> Any:
    require(given[name].dim() or given["self"].dtype == given["other"].dtype, "")
    require(not has_shape(given[name], shape), "")
    return operators.call(op, (), given | {name: given[name].expand(list(shape))})


def _match_expanded(node: Node, name: str) -> Match | None:
    is_binary = node.packet in _ARITHMETIC and all(_is_tensor(node.arg(key)) for key in ("self", "other"))
    return adjustment(with_operand_expanded, node, name, node.result.tensor.shape) if is_binary else None


@general(order=24)
def expand_first_operand(node: Node, memory: Memory) -> Match | None:
    """Expanding both would store a large constant where one of them is a small one."""
    return _match_expanded(node, "self")


@general(order=25)
def expand_second_operand(node: Node, memory: Memory) -> Match | None:
    return _match_expanded(node, "other")


@general(order=26)
def broadcast(node: Node, memory: Memory) -> Match | None:
    return _match_broadcast(node, expands=True)


def with_mask_unexpanded(op: str, given: Arguments, mask: Tensor) -> Any:
    return operators.call(op, (), given | {"mask" if "mask" in given else "condition": mask})


@general(order=-10)
def leave_masks_to_broadcast(node: Node, memory: Memory) -> Match | None:
    mask = find_unexpanded_mask(node)
    return None if mask is None or memory.is_written(mask) else adjustment(with_mask_unexpanded, node, mask)


def with_one_axis(op: str, given: Arguments, names: Sequence[str], shapes: Sequence[Shape]) -> Any:
    results = leaves_of(operators.call(op, (), given | {name: given[name].reshape(1) for name in names}))
    return [reshaped(result, shape) for result, shape in zip(results, shapes, strict=True)]


@general(order=-4)
def give_scalars_an_axis(node: Node, memory: Memory) -> Match | None:
    """For ops that treat a 0-d tensor as one of a single element."""
    given = node.all_arguments()
    names = tuple(name for name, arg in given.items() if _is_tensor(arg) and not arg.tensor.rank and name != "value")
    if not names or not node.op.startswith("aten.") or not effects.is_pure(node):
        return None
    if is_elementwise(node):
        dtypes = {arg.tensor.dtype for arg in _find_operands(node).values() if _is_tensor(arg)}
        is_alike = len(dtypes) <= 1
    else:
        is_alike = node.packet in _TAKE_SCALAR_AS_ROW
    if not is_alike or not all(value.is_tensor for value in node.results):
        return None
    return adjustment(with_one_axis, node, names, tuple(value.tensor.shape for value in node.results))
