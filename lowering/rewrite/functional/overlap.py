"""Tell from the views that made them whether two tensors may hold the same element."""

from __future__ import annotations

from collections.abc import Mapping

from lowering.ir.graph import Value

_CUTS = ("aten.unbind", "aten.split", "aten.split_with_sizes")  # whose results never meet


def lineage(view: Value, parents: Mapping[Value, Value]) -> list[Value]:
    """The view, the tensor that it views, and so on to the one that owns the memory."""
    chain = [view]
    while chain[-1] in parents:
        chain.append(parents[chain[-1]])
    return chain


def may_overlap(a: Value, b: Value, parents: Mapping[Value, Value]) -> bool:
    """False only if the two own other memory, or lie in separate parts of one tensor."""
    left, right = lineage(a, parents), lineage(b, parents)
    if left[-1] is not right[-1]:
        return False
    while left and right and left[-1] is right[-1]:
        whole = left.pop()
        right.pop()
    if not left or not right or 0 in whole.tensor.strides:
        return True
    first, second = left[-1], right[-1]
    if first.producer is not None and first.producer is second.producer:
        return first.producer.packet not in _CUTS
    one, other = _span_of(first, whole), _span_of(second, whole)
    if one is None or other is None or one[0] != other[0]:
        return True
    return max(one[1], other[1]) < min(one[2], other[2])


def _span_of(part: Value, whole: Value) -> tuple[int, int, int] | None:
    """The axis that a `select` or `slice` cuts, with its start and end there, if these are the same in each call."""
    node = part.producer
    if node is None or node.op not in ("aten.select.int", "aten.slice.Tensor"):
        return None
    axis = node.arg("dim", 0) % whole.tensor.rank
    if node.op == "aten.select.int":
        start = node.arg("index")
        end = (start + 1 or None) if type(start) is int else start
    else:
        start, end = node.arg("start", None), node.arg("end", None)
    bounds, size = [bound for bound in (start, end) if bound is not None], whole.tensor.shape[axis]
    if not all(type(bound) is int and (bound >= 0 or type(size) is int) for bound in bounds):
        return None
    start, end, _ = slice(start, end).indices(size if type(size) is int else 2**63 - 1)
    return axis, start, end
