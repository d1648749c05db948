"""The facts of a call that a back end may mind. A form is a set of them, written as "self:bool keepdim=false".

Of a tensor argument, or of `result`: its dtype and rank (`self:bool`, `self:rank4`), `:computed` or `:constant`, and
`:number` where a Python number stands for it. Of any other: its value (`mode=reflect`), `:set` unless it is the
default, `:negative`, `:float`, `:huge` (beyond 32 bits), `:tiny` and `:symbolic`. Of a list: `:none`, `:many`, `:gaps`
(it holds None), `:several` (tensors), `:unequal`, `:positive` and `:above1`. Of the whole call:

    bool, int64...  some tensor has this dtype         mixed      the operands differ in dtype
    rank>1, rank>4  some tensor has more axes          converts   the result's dtype is no operand's
    dynamic         some size is not fixed             broadcast  element-wise, on operands of different shapes
    empty           some tensor has no elements        uneven     it resizes or pools by no whole factor
    idle            a squeeze or split with no effect  shrinks    it resizes or pools to a smaller size
    partial         a scatter of a part of its source, or a scatter or gather whose index is smaller on another axis
    spreads         element-wise, and a constant broadcasts its one computed operand
    diagonal        an einsum that names an axis of one operand twice
    fragile         a view or reshape that relies on the strides that a kernel chose
    chained         a slice_scatter into the result of another
    masked          it reduces a tensor that was just filled, in places, with a number that may be infinite
    expanded        it transposes an expansion, or is a where or masked_fill whose mask was needlessly expanded
    strided         a group_norm whose input is not contiguous, and has other readers
    reduced         it divides a reduction's result, or combines that with a smaller tensor that is no scalar
    unread          a max whose indices or values nothing reads
    blind           an attention whose mask may hide every key from a row
    grouped         an attention with several key heads, and more query heads
    multi_query     an attention whose keys have one head, or are copies of one
    square          it swaps the heads and the rows of a product, and they are equally many
    weight_only     it dequantizes for a product or convolution of unquantized values
    unfused         it quantizes, dequantizes or chooses a scale for anything but products and convolutions
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lowering.analysis import makers
from lowering.analysis.layouts import has_strides_of_a_kernel, is_element_wise, swaps_like_axes_of_a_product
from lowering.ir import ops
from lowering.ir.graph import Arg, Node, Value, values_in
from lowering.ir.ops import families

Form = frozenset[str]

_RESHAPING = ("aten.view.default", "aten._unsafe_view.default", "aten.reshape.default", "aten.flatten.using_ints")
_EXTREMES = families.aten("amax amin max min argmax argmin")
_RESIZES = ("aten.upsample_", "aten._upsample_", "aten.adaptive_", "aten._adaptive_")


def facts_of(node: Node, is_computed: Callable[[Value], bool]) -> Form:
    """`is_computed` tells the values that depend on the program's inputs, as weights do not."""
    schema, facts = ops.schema(node.op), set[str]()
    for name, arg in node.all_arguments().items():
        formal = schema.parameters.get(name) if schema else None
        if tensors := [value for value in values_in(arg) if value.is_tensor]:
            facts.update(fact for value in tensors for fact in _of_tensor(name, value))
            facts.add(f"{name}:computed" if any(map(is_computed, tensors)) else f"{name}:constant")
        elif formal and formal.type.startswith("Tensor") and arg is not None:
            facts.update((f"{name}:number", *_of_numbers(name, arg)))
        else:
            facts.update(_of_literal(name, arg, node.has_default(name)))
        if type(arg) is tuple:
            facts.update(_of_list(name, arg))
    facts.update(fact for value in node.results if value.is_tensor for fact in _of_tensor("result", value))
    if _spreads(node, is_computed):
        facts.add("spreads")
    return frozenset((*facts, *_of_call(node), *_of_neighbours(node)))


def _spreads(node: Node, is_computed: Callable[[Value], bool]) -> bool:
    if len(node.operands) != 2 or not is_element_wise(node) or not all(value.is_tensor for value in node.operands):
        return False
    computed, result = list(filter(is_computed, node.operands)), node.results[0].tensor
    return len(computed) == 1 and result.rank > 1 and result.is_static and computed[0].tensor.numel < result.numel


def _of_tensor(name: str, value: Value) -> Iterator[str]:
    tensor = value.tensor
    yield from (str(tensor.dtype), f"{name}:{tensor.dtype}", f"{name}:rank{tensor.rank}")
    yield from (f"rank>{rank}" for rank in (1, *range(4, tensor.rank)) if tensor.rank > rank)
    if not tensor.is_static:
        yield "dynamic"
    if 0 in tensor.shape:
        yield "empty"


def _of_literal(name: str, arg: Arg, is_default: bool) -> Iterator[str]:
    if not is_default and arg is not None:
        yield f"{name}:set"
    if type(arg) not in (tuple, float) and not values_in(arg) and " " not in str(arg):
        yield f"{name}={arg}".lower()
    yield from _of_numbers(name, arg)


def _of_numbers(name: str, arg: Arg) -> Iterator[str]:
    for item in arg if type(arg) is tuple else (arg,):
        if type(item) is Value:
            yield from ("dynamic", f"{name}:symbolic")
        elif type(item) in (int, float):
            if type(item) is float:
                yield f"{name}:float"
            if 0 < abs(item) <= 1e-8:
                yield f"{name}:tiny"
            if item < 0:
                yield f"{name}:negative"
            if abs(item) >= 2**31:
                yield f"{name}:huge"


def _of_list(name: str, items: tuple[Arg, ...]) -> Iterator[str]:
    numbers = {item for item in items if type(item) in (int, float)}
    holds = {
        "none": not items,
        "many": len(items) > 1,
        "gaps": None in items,
        "several": sum(value.is_tensor for value in values_in(items)) > 1,
        "unequal": len(numbers) > 1,
        "positive": max(numbers, default=0) > 0,
        "above1": max(numbers, default=0) > 1,
    }
    return (f"{name}:{fact}" for fact, is_true in holds.items() if is_true)


def _of_call(node: Node) -> Iterator[str]:
    operands = [value.tensor for value in node.operands if value.is_tensor]
    result = next((value.tensor for value in node.results if value.is_tensor), None)
    if not operands or result is None:
        return
    dtypes = {operand.dtype for operand in operands}
    if len(dtypes) > 1:
        yield "mixed"
    if result.dtype not in dtypes:
        yield "converts"
    pairs_elements = is_element_wise(node) or node.packet == "aten.copy"
    if pairs_elements and any(operand.shape != result.shape for operand in operands):
        yield "broadcast"
    if node.packet == "aten.squeeze" and result.rank == operands[0].rank:
        yield "idle"
    if node.packet in families.SPLITS and len(node.results) == 1:
        yield "idle"
    if (
        node.packet in families.ATTENTION
        and result.rank > 2
        and operands[1].shape[-3:-2] not in ((), (1,), result.shape[-3:-2])
    ):
        yield "grouped"
    if node.op.startswith("aten.scatter") and len(operands) == 3 and operands[1].shape != operands[2].shape:
        yield "partial"
    if node.packet == "aten.einsum":
        terms = node.arg("equation").replace("...", "").replace(" ", "").partition("->")[0].split(",")
        if any(len(set(term)) < len(term) for term in terms):
            yield "diagonal"
    if node.packet in ("aten.gather", "aten.scatter", "aten.scatter_add") and operands[1].rank == operands[0].rank:
        sizes = enumerate(zip(operands[0].shape, operands[1].shape, strict=True))
        if any(before != after and axis != node.arg("dim") % result.rank for axis, (before, after) in sizes):
            yield "partial"
    if node.op.startswith(_RESIZES):
        for before, after in zip(operands[0].sizes, result.sizes, strict=False):
            if before and after and before % after and after % before:
                yield "uneven"
            if after < before:
                yield "shrinks"


def _of_neighbours(node: Node) -> Iterator[str]:
    if node.op in _RESHAPING and has_strides_of_a_kernel(node.operands[0]):
        yield "fragile"
    if node.packet == "aten.slice_scatter" and (earlier := node.operands[0].producer) and earlier.op == node.op:
        yield "chained"
    if node.packet in _EXTREMES and makers.is_masked(node.operands[0]):
        yield "masked"
    if node.packet == "aten.max" and not all(value.uses for value in node.results):
        yield "unread"
    if node.packet in families.ATTENTION and _has_one_key_head(node):
        yield "multi_query"
    if node.packet in families.ATTENTION and makers.may_hide_a_row(node):
        yield "blind"
    if makers.find_unexpanded_mask(node) or makers.find_unexpanded_operand(node):
        yield "expanded"
    if node.packet == "aten.group_norm" and len((x := node.operands[0]).uses) > 1 and not x.tensor.is_contiguous:
        yield "strided"
    if makers.follows_reduction(node):
        yield "reduced"
    if swaps_like_axes_of_a_product(node):
        yield "square"
    if _dequantizes(node) and any(map(_computes_on_floats, node.result.uses)):
        yield "weight_only"
    if node.op.startswith(families.QUANTIZING_PREFIXES) and not _serves_products(node):
        yield "unfused"


def _has_one_key_head(node: Node) -> bool:
    query, key = node.operands[:2]
    while key.producer and key.producer.packet in families.RESHAPES | families.EXPANSIONS:
        key = key.producer.operands[0]
    is_batched = query.tensor.rank == 4 <= key.tensor.rank and query.tensor.shape[1] != 1
    return is_batched and all(size == 1 for size in key.tensor.shape[1:-2])


def _serves_products(node: Node) -> bool:
    users = [user for value in node.results for user in value.uses if user.packet not in families.SIZE_QUERIES]
    return all(_serves_products(user) if user.op in families.QDQ else _is_weighted(user) for user in users)


def _is_weighted(node: Node) -> bool:
    return node.packet in families.LINEARS or node.packet in families.ALL_CONVOLUTIONS


def reads_dequantized(node: Node) -> bool:
    return any(_dequantizes(value.producer) for value in node.operands)


def _dequantizes(node: Node | None) -> bool:
    return node is not None and node.op.startswith(families.QUANTIZING_PREFIXES) and ".dequantize" in node.op


def _computes_on_floats(user: Node) -> bool:
    return _is_weighted(user) and not all(_dequantizes(operand.producer) for operand in user.operands[:2])
