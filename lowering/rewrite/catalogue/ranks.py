"""Do an op on fewer axes: merge those that it treats alike, and reshape its results back.

The reshapes at either end still have the many axes. They meet those of the neighbouring nodes, and the caller of the
driver fuses each such pair, so a whole region ends up in tensors of few axes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor

from lowering.analysis.memory import Memory
from lowering.bridge import operators
from lowering.bridge.recorder import is_certain
from lowering.ir import ops, views
from lowering.ir.graph import Node
from lowering.ir.leaves import leaves_of, map_leaves
from lowering.ir.ops import effects, families
from lowering.ir.ops.families import aten
from lowering.rewrite.catalogue import general
from lowering.rewrite.catalogue.views import Shape, has_shape, reshaped
from lowering.rewrite.rules import Match, adjustment, require

Arguments = dict[str, Any]
FEW = 4  # so many axes are enough for any op here

_ELEMENTWISE = families.DROPOUTS | aten("""
    to _to_copy clone contiguous copy fill zeros_like ones_like full_like empty_like rand_like randn_like where
    masked_fill __and__ __or__ __xor__ floor_divide rsub gelu silu mish elu selu celu relu6 hardtanh hardswish
    hardsigmoid leaky_relu softplus log_sigmoid threshold isclose isfinite
    fake_quantize_per_tensor_affine multiply divide subtract
""") | {"quantized_decomposed.quantize_per_tensor", "quantized_decomposed.dequantize_per_tensor"}  # fmt: skip
_FACTORIES = aten("zeros ones full empty rand randn randint new_zeros new_ones new_full new_empty")
_REDUCTIONS = aten("""
    sum nansum mean prod amax amin any all var std var_mean std_mean logsumexp linalg_vector_norm count_nonzero argmax
    argmin max min aminmax median
""")
_ALONG_AN_AXIS = families.with_copies(families.SLICES | families.SELECTIONS | families.SPLITS) | aten("""
    softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp sort argsort topk
    kthvalue glu cat concat concatenate index_select index_add index_copy index_fill slice_scatter select_scatter gather
    scatter scatter_add scatter_reduce
""")
_ON_CHANNELS = aten("batch_norm _native_batch_norm_legit_no_training group_norm instance_norm prelu")
# Ops over a batch: how many last axes are no part of it, and the operands that have it.
_BATCHED = {
    "aten.matmul": (2, "self other"),
    "aten.scaled_dot_product_attention": (2, "query key value attn_mask"),
    "aten.linear": (1, "input"),
    "aten.embedding": (0, "indices"),
    "aten.one_hot": (0, "self"),
    "aten.view_as_real": (0, "self"),
    "aten.view_as_complex": (1, "self"),
    **dict.fromkeys(aten("tril triu"), (2, "self")),
    **dict.fromkeys(aten("pixel_shuffle pixel_unshuffle"), (3, "self")),
}


def is_elementwise(node: Node) -> bool:
    """Whether each element of the results follows from those in its place, once the operands are broadcast."""
    schema = ops.schema(node.op)
    if node.op in ("aten.to.other", "aten.where.default") or not node.results or effects.written_by(node):
        return False
    is_tagged = schema is not None and "pointwise" in schema.tags
    return is_tagged or node.packet in _ELEMENTWISE or node.op in ("aten.max.other", "aten.min.other")


def rank_of(node: Node) -> int:
    return max((value.tensor.rank for value in (*node.operands, *node.results) if value.is_tensor), default=0)


@general(order=-10)
def merge_many_axes(node: Node, memory: Memory) -> Match | None:
    return _match_merge(node) if rank_of(node) > FEW else None


@general(order=-7)
def divide_a_number_on_one_axis(node: Node, memory: Memory) -> Match | None:
    """Before any rule broadcasts the number: with dynamic sizes, that would hide that it is a constant."""
    is_quotient = node.packet == "aten.div" and len(node.operands) == 2 and node.operands[0].is_tensor
    is_number = is_quotient and all(size == 1 for size in node.operands[0].tensor.shape)
    return _match_merge(node) if is_number and 1 < rank_of(node) <= FEW else None


@general(order=40)
def merge_few_axes(node: Node, memory: Memory) -> Match | None:
    return _match_merge(node) if 1 < rank_of(node) <= FEW else None


def _match_merge(node: Node) -> Match | None:
    if node.op == "aten.sym_size.int":
        return adjustment(as_known_size, node)
    if not effects.is_known(node) or effects.written_by(node) or not all(value.is_tensor for value in node.results):
        return None
    if (found := _find_merge(node)) is None:
        return None
    return adjustment(on_fewer_axes, node, tuple(value.tensor.shape for value in node.results), *found)


def _find_merge(node: Node) -> tuple[Any, ...] | None:
    """A function of the op, its arguments and the first result's shape; then what else that takes."""
    packet, given = node.packet, node.all_arguments()
    if (order := views.permutation_of(node)) is not None:
        return _permute, order
    if packet.removesuffix("_copy") in families.EXPANSIONS:
        return (_expand,)
    if is_elementwise(node):
        return _merge_batch, 0, tuple(given)
    if packet in _BATCHED and not given.get("enable_gqa"):
        return _merge_batch, _BATCHED[packet][0], tuple(_BATCHED[packet][1].split())
    if packet in aten("layer_norm native_layer_norm rms_norm"):
        return _merge_batch, len(given["normalized_shape"]), ("input",)
    if packet in _FACTORIES and "size" in given:
        return (_make_flat,)
    if packet in _REDUCTIONS:
        return _reduce, given.get("dim")
    if packet in _ALONG_AN_AXIS and type(given.get("dim")) is int:
        return _merge_around, given["dim"]
    if packet in _ON_CHANNELS:
        return (_merge_after_channels,)
    if packet == "aten.constant_pad_nd" or (packet == "aten.pad" and given["mode"] == "constant"):
        return (_pad,)
    return {"aten.flip.default": (_flip,), "aten.index.Tensor": (_index,), "aten.index_put.default": (_put,)}.get(
        node.op
    )


def as_known_size(op: str, given: Arguments) -> Any:
    return given["self"].shape[given["dim"]]


def on_fewer_axes(op: str, given: Arguments, shapes: Sequence[Shape], merge: Callable[..., Any], *rest: Any) -> Any:
    given = {name: arg for name, arg in given.items() if name != "memory_format"}
    results = leaves_of(merge(op, given, shapes[0], *rest))
    return [reshaped(result, shape) for result, shape in zip(results, shapes, strict=True)]


def _find_runs(shape: Shape, key: Callable[[int], Any]) -> list[list[int]]:
    """Neighbouring axes with equal keys, less those of size 1."""
    axes = [axis for axis, size in enumerate(shape) if not is_certain(size == 1)]
    return [list(run) for _, run in groupby(axes, key)]


def _merge_sizes(shape: Shape, runs: Sequence[Sequence[int]]) -> list[Any]:
    return [prod(shape[axis] for axis in run) for run in runs]


def _isolate(x: Tensor, axis: int) -> Tensor:
    """Three axes, of which this one is the middle."""
    return reshaped(x, [prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])])


def _permute(op: str, given: Arguments, shape: Shape, order: Sequence[int]) -> Tensor:
    """Each step brings one run of axes to its place, past those that are yet to be placed."""
    x: Tensor = given["self"]
    sizes, held = x.shape, [axis for axis in range(x.dim()) if not is_certain(x.shape[axis] == 1)]
    wanted = [axis for axis in order if axis in held]
    while held != wanted:
        shifts = {axis: wanted.index(axis) - place for place, axis in enumerate(held)}
        runs = [list(run) for _, run in groupby(held, shifts.__getitem__)]
        steps = sorted(range(len(runs)), key=lambda run: wanted.index(runs[run][0]))
        if len(runs) > FEW:
            first = next(place for place, run in enumerate(steps) if run != place)
            parts = runs[:first], runs[first : steps[first]], [runs[steps[first]]], runs[steps[first] + 1 :]
            steps = [run for run in ((0, 2, 1, 3) if first else (1, 0, 2)) if run < sum(map(bool, parts))]
            runs = [[axis for run in part for axis in run] for part in parts if part]
        x = reshaped(x, _merge_sizes(sizes, runs)).permute(steps)
        held = [axis for step in steps for axis in runs[step]]
    return x


def _expand(op: str, given: Arguments, shape: Shape) -> Tensor:
    x: Tensor = given["self"]
    old = [*[1] * (len(shape) - x.dim()), *x.shape]
    runs = _find_runs(shape, lambda axis: is_certain(old[axis] == 1))
    sizes, wanted = _merge_sizes(old, runs), _merge_sizes(shape, runs)
    if len(runs) <= FEW:
        x = reshaped(x, sizes)
        return x if has_shape(x, wanted) else x.expand(wanted)
    for axis, size in enumerate(wanted):
        if is_certain(sizes[axis] == 1):
            before, after = prod(wanted[:axis]), prod(sizes[axis + 1 :])
            x = x.reshape(before, 1, after).expand(before, size, after)
    return x


def _merge_batch(op: str, given: Arguments, shape: Shape, core: int, names: Sequence[str]) -> Any:
    """Axes merge where the same operands are broadcast. If too many are left, the first are broadcast for real."""
    tensors = {name: x for name in names if isinstance(x := given.get(name), Tensor) and x.dim() > core}
    require(tensors, "")
    rank = max(x.dim() for x in tensors.values()) - core
    shapes = {name: [*[1] * (rank + core - x.dim()), *x.shape] for name, x in tensors.items()}
    columns = list(zip(*shapes.values(), strict=True))[:rank]
    batch = [next((size for size in column if not is_certain(size == 1)), 1) for column in columns]
    runs = _find_runs(batch, lambda axis: [is_certain(size == 1) for size in columns[axis]]) or [[]]
    if (excess := len(runs) + core - FEW) > 0:
        runs[: excess + 1] = [[axis for run in runs[: excess + 1] for axis in run]]
    if "attention" in op and len(runs) == 1:  # back ends expect a batch and heads
        runs.append([])
    for name, x in tensors.items():
        sizes = shapes[name]
        if not all(is_certain(sizes[axis] == 1) for axis in runs[0]):
            sizes = [batch[axis] if axis in runs[0] else size for axis, size in enumerate(sizes)]
        x = x if is_certain(x.numel() == prod(sizes)) else x.expand(sizes)
        given[name] = reshaped(x, [*_merge_sizes(sizes, runs), *sizes[rank:]])
    return operators.call(op, (), given)


def _make_flat(op: str, given: Arguments, shape: Shape) -> Any:
    if "self" in given:
        given["self"] = reshaped(given["self"], [given["self"].numel()])
    return operators.call(op, (), given | {"size": [prod(shape)]})


def _reduce(op: str, given: Arguments, shape: Shape, dim: int | Sequence[int] | None) -> Any:
    x: Tensor = given["self"]
    dims = sorted(axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim())))
    require(dim is None or isinstance(dim, int) or dim or not op.startswith(("aten.any", "aten.all")), "")
    runs = [list(run) for _, run in groupby(range(x.dim()), dims.__contains__)]
    if len(runs) > FEW:
        kept = [axis for axis in range(x.dim()) if axis not in dims]
        merged, places = x.permute([*kept, *dims]).reshape(_merge_sizes(x.shape, [kept, dims])), [1]
    else:
        merged, places = reshaped(x, _merge_sizes(x.shape, runs)), [at for at, run in enumerate(runs) if run[0] in dims]
    changes = {} if dim is None else {"dim": places[0] if isinstance(dim, int) else places}
    return operators.call(op, (), given | changes | {"self": merged})


def _merge_around(op: str, given: Arguments, shape: Shape, dim: int) -> Any:
    first: Tensor = next(leaf for leaf in leaves_of(given.get("self", given.get("tensors"))))
    dim %= first.dim()
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    head, tail = [prod(before)] if before else [], [prod(after)] if after else []

    def merge(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.dim():
            return x
        if op.startswith("aten.select_scatter") and x.dim() < first.dim():
            return reshaped(x, [*head, *tail])
        require(
            x.dim() == first.dim() and has_shape(x, [*before, x.shape[dim], *after]), "its operands differ in shape"
        )
        return reshaped(x, [*head, x.shape[dim], *tail])

    is_list = op.startswith("aten.index_")  # its index is a list of places, whatever the operand's shape
    merged = {name: arg if is_list and name == "index" else map_leaves(arg, merge) for name, arg in given.items()}
    return operators.call(op, (), merged | {"dim": len(head)})


def _merge_after_channels(op: str, given: Arguments, shape: Shape) -> Any:
    name = "input" if "input" in given else "self"
    return operators.call(op, (), given | {name: reshaped(given[name], [*shape[:2], prod(shape[2:])])})


def _pad(op: str, given: Arguments, shape: Shape) -> Tensor:
    x: Tensor = given["self"]
    for back, (start, end) in enumerate(zip(given["pad"][::2], given["pad"][1::2], strict=True)):
        if not (is_certain(start == 0) and is_certain(end == 0)):
            axis = x.dim() - 1 - back
            padded = operators.call(op, (), given | {"self": _isolate(x, axis), "pad": [0, 0, start, end]})
            x = padded.reshape([*x.shape[:axis], *shape[axis:]])
    return x


def _flip(op: str, given: Arguments, shape: Shape) -> Tensor:
    x: Tensor = given["self"]
    for dim in given["dims"]:
        x = _isolate(x, dim % x.dim()).flip(1).reshape(list(shape))
    return x


class _Indexing:
    """Advanced indexing as lists of places in the first axes of a tensor, whose other axes are merged into one."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        require(all(index.dtype in (torch.int32, torch.int64) for index in given.values()), "it takes a mask")
        axes, rest = list(given), [axis for axis in range(x.dim()) if axis not in given]
        spread = torch.broadcast_tensors(*given.values()) if len(given) > 1 else list(given.values())
        self.order, self.places = [*axes, *rest], [reshaped(index, [index.numel()]) for index in spread]
        sizes, row = [x.shape[axis] for axis in axes], [x.shape[axis] for axis in rest]
        if len(axes) >= FEW:
            flat = torch.zeros_like(self.places[0], dtype=torch.int64)
            for index, size in zip(self.places, sizes, strict=True):
                flat = flat * size + torch.where(index < 0, index + size, index)
            self.places, sizes = [flat], [prod(sizes)]
        self.table = reshaped(x.permute(self.order), [*sizes, prod(row)])
        self.picked = [*spread[0].shape, *row]
        # Where the indexed axes are neighbours, the indices' axes stand in their place and not first.
        count, lead = spread[0].dim(), axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.picked_order = [*range(count, count + lead), *range(count), *range(count + lead, len(self.picked))]


def _index(op: str, given: Arguments, shape: Shape) -> Tensor:
    plan = _Indexing(given["self"], given["indices"])
    return plan.table[tuple(plan.places)].reshape(plan.picked).permute(plan.picked_order)


def _put(op: str, given: Arguments, shape: Shape) -> Tensor:
    plan = _Indexing(given["self"], given["indices"])
    values = given["values"].expand([plan.picked[axis] for axis in plan.picked_order])
    rows = values.permute(views.inverse(plan.picked_order)).reshape(plan.places[0].shape[0], plan.table.shape[-1])
    written = plan.table.index_put(tuple(plan.places), rows, given.get("accumulate", False))
    return written.reshape([shape[axis] for axis in plan.order]).permute(views.inverse(plan.order))
