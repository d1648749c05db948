"""Build the twins of one selection beside its nodes, and only then put them in their place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from lowering.bridge import operators
from lowering.ir.acceptance import can_be_equal
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import families
from lowering.rewrite.catalogue import masks
from lowering.rewrite.editor import Editor, nodes_between
from lowering.rewrite.rules import require
from lowering.rewrite.selections import dense, rows

_WITH_SIZES = families.aten("expand zeros ones full new_zeros new_ones new_full") | families.RESHAPES
_ON_SIZES = ("aten.sym_size.", "aten.sym_numel.", *families.NUMBER_PREFIXES, *families.CHECK_PREFIXES)


class Twins:
    def __init__(self, editor: Editor) -> None:
        self.cost = ""  # for the report
        self._editor = editor
        self._twins: dict[Value, Value] = {}
        self._axes: dict[Value, int] = {}
        self._numbers: set[Value] = set()  # that follow from the data
        self._counts: set[Value] = set()  # those of them that are the number of rows
        self._endings: dict[Node, Value] = {}
        self._made: list[Node] = []
        self._preserved = editor.program.preserved
        self._keep: Value
        self._mask: Hashable = None

    def replace(self, region: Sequence[Node], sources: Sequence[Node]) -> None:
        """`region` is in graph order. Before it changes anything but to add nodes, it may raise `CannotLower`."""
        for node in region:
            is_named = any(value.mentions or value in self._preserved for value in node.results)
            require(not node.annotations and not is_named, "an annotation refers to it")
            if node in sources:
                self._begin(node)
            elif node.op.startswith(_ON_SIZES):
                self._follow_size(node)
            elif node.op == "aten.slice.Tensor" and node.arg(0) in self._numbers:
                self._endings[node] = self._cut_counts(node, sources[0])
            else:
                self._follow_rows(node)
        for node, result in self._endings.items():
            self._editor.replace(node, result, heir=None)
        for node in reversed(region):
            if node.graph:
                node.graph.remove(node)

    def discard(self) -> None:
        for node in reversed(self._made):
            if node.graph and not any(value.uses for value in node.results):
                node.graph.remove(node)

    def _call(self, node: Node, rule: Callable[..., Any], *args: Any) -> Any:
        start = node.previous
        result = self._editor.call(rule, *args, before=node)
        self._made += nodes_between(start, node)
        return result

    def _begin(self, node: Node) -> None:
        require(not any(value.is_tensor and rows.data_axes(value) for value in node.operands), "it selects twice")
        if (mask := rows.mask_of(node)) is None:
            self._numbers.update(node.results)
            return
        if self._mask is None:
            self._keep, self._mask = self._call(node, dense.flatten_mask, mask), rows.identify(mask)
        axis = found[0] if node.packet == "aten.index" and (found := rows.only_mask(node)) else 0
        if node.op in rows.FINDS_COORDINATES:
            twins = self._call(node, dense.list_coordinates, mask, type(node.outputs[0]) is tuple)
        else:
            twins = self._call(node, masks.merge_axes, node.operands[0], axis, mask)
        self._twins.update(zip(node.results, leaves_of(twins), strict=True))
        self._axes.update(dict.fromkeys(node.results, axis))

    def _follow_size(self, node: Node) -> None:
        require(not any(value.is_tensor for value in node.results), "it gives a tensor")
        self._numbers.update(node.results)
        if node.packet == "aten.sym_size" and node.arg(1) % node.arg(0).tensor.rank == self._axes.get(node.arg(0)):
            self._counts.update(node.results)

    def _cut_counts(self, node: Node, counting: Node) -> Any:
        end, least = node.arg("end"), counting.arg("minlength")
        is_start = not node.arg("start") and node.arg("step") == 1 and node.result.tensor.is_static
        require(is_start and type(end) is type(least) is int and 0 < end <= least, "its length depends on the data")
        operands = (counting.arg(0), counting.arg("weights"))
        return self._call(node, dense.count_first_values, *operands, end, node.result.tensor.dtype)

    def _follow_rows(self, node: Node) -> None:
        allowed = (
            self._counts if node.packet in _WITH_SIZES and node.arg("fill_value", None) not in self._counts else ()
        )
        require(all(value in allowed for value in self._numbers.intersection(node.operands)), "it computes with a size")
        others = [value for value in node.operands if value.is_tensor and value not in self._twins]
        require(not any(map(rows.data_axes, others)), "it meets another selection")
        require(node.results and all(value.is_tensor for value in node.results), "it gives no tensor")
        if any(map(rows.data_axes, node.results)):
            self._extend(node)
        else:
            self._endings[node] = self._end(node)

    def _extend(self, node: Node) -> None:
        length = self._keep.tensor.shape[0]
        shapes = [list(value.tensor.shape) for value in node.results]
        for value, shape in zip(node.results, shapes, strict=True):
            axes = rows.data_axes(value)
            require(len(axes) == 1 and getattr(shape[axes[0]], "name", None), "it mixes the selected rows")
            self._axes[value], shape[axes[0]] = axes[0], length
        require(rows.is_row_wise(node, self._axes), "it mixes the selected rows")

        def twin_of(value: Value) -> Any:
            if node.packet in rows.LOOKS_UP and value in self._twins:  # another row's index may be out of range
                return self._call(node, dense.clear_other_rows, self._twins[value], self._axes[value], self._keep)
            return length if value in self._counts else self._twins.get(value, value)

        if node.packet in families.RESHAPES:
            twins = [self._call(node, dense.reshape_rows, twin_of(node.operands[0]), shapes[0])]
        else:
            twins = leaves_of(self._call(node, operators.call, node.op, *map_values((node.args, node.kwargs), twin_of)))
        for twin, shape in zip(twins, shapes, strict=True):
            fits = map(partial(can_be_equal, self._editor.program), twin.tensor.shape, shape)
            require(twin.tensor.rank == len(shape) and all(fits), "it mixes the selected rows")
        self._twins.update(zip(node.results, twins, strict=True))
        if node.packet in families.MATRIX_PRODUCTS:
            self.cost = f"a layer that ran on the rows that a mask selects now runs on all {length}"

    def _end(self, node: Node) -> Any:
        x = node.operands[0]
        if node.packet in families.SUMS and x in self._twins:
            dims, result = sorted(rows.dims_of(node, x.tensor.rank)), node.result.tensor
            require(self._axes[x] in dims, "it keeps the selected rows")
            shared = (self._twins[x], self._axes[x], self._keep, dims, node.packet == "aten.mean")
            return self._call(node, dense.add_up_rows, *shared, result.shape, result.dtype)
        require(x not in self._twins, "it needs the selected rows themselves")
        if node.op == "aten.index_add.default":
            indices = [*[None] * (node.arg("dim") % x.tensor.rank), node.arg("index")]
            return self._put(node, indices, node.arg("source"), True, node.arg("alpha"))
        require(node.op == "aten.index_put.default", "it needs the selected rows themselves")
        values, accumulate = node.arg("values"), node.arg("accumulate")
        if (found := rows.only_mask(node)) is None:
            return self._put(node, list(node.arg("indices")), values, accumulate, 1)
        dim, mask = found
        require(rows.identify(mask) == self._mask, "it writes through another mask")
        self._require_aligned(values, x.tensor.rank - dim - mask.tensor.rank)
        return self._call(node, masks.write_where, x, dim, mask, self._twins[values], accumulate)

    def _put(self, node: Node, indices: list[Any], values: Value, accumulate: bool, alpha: Any) -> Any:
        x, dims = node.operands[0], [dim for dim, index in enumerate(indices) if index is not None]
        are_vectors = all(indices[dim] in self._twins and indices[dim].tensor.rank == 1 for dim in dims)
        require(are_vectors and dims[-1] - dims[0] == len(dims) - 1, "it has other indices too")
        later = x.tensor.rank - dims[-1] - 1
        if values in self._twins:
            self._require_aligned(values, later)
        else:
            require(values.tensor.rank <= later or values.tensor.shape[-later - 1] == 1, "its values have rows")
        twins = [self._twins.get(index) for index in indices]
        return self._call(
            node, dense.put_kept_rows, x, twins, self._keep, self._twins.get(values, values), accumulate, alpha
        )

    def _require_aligned(self, values: Value, later_axes: int) -> None:
        require(self._axes.get(values) == values.tensor.rank - later_axes - 1, "its values have other rows")
