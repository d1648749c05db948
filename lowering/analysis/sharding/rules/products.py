"""Matrix products, convolutions, attention and embeddings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from lowering.analysis.sharding.extents import product, quotient
from lowering.analysis.sharding.placements import Shard
from lowering.analysis.sharding.rules.kinds import Einsum, Labels, Rule, Strategy
from lowering.analysis.sharding.rules.table import aligned, all_but, einsum, labelled, rank_of, rule, shapes_of
from lowering.ir.expressions import Dim
from lowering.ir.graph import Node

_ALIGNMENT = 16  # bytes, of which `_grouped_mm` wants each stride to be a multiple
_INT_MM_MULTIPLE, _INT_MM_MIN_ROWS = 8, 17  # what CUDA's `_int_mm` asks of its widths, and of its rows


@rule("linear")
def linear(node: Node) -> Rule:
    rows = all_but(rank_of(node) - 1)
    columns = ["n"] * (rank_of(node, "weight") - 1)
    result = [*rows, *columns]
    bias = aligned(result, node.arg("bias"))
    return einsum(
        node, {"input": [*rows, "k"], "weight": [*columns, "k"], "bias": bias}, [result], summed=["k"], added="bias"
    )


def _product(node: Node, first: int) -> tuple[Labels, Labels, Labels]:
    left, right = rank_of(node, first), rank_of(node, first + 1)
    batch = all_but(max(left, right, 2) - 2)
    rows, columns = ["m"] if left > 1 else [], ["n"] if right > 1 else []
    return [*batch, *rows, "k"][-left:], [*batch, "k", *columns][-right:], [*batch, *rows, *columns]


@rule("matmul mm bmm mv dot")
def matmul(node: Node) -> Rule:
    return labelled(node, _product(node, 0), ["k"])


class IntegerProduct(Einsum):
    """Leaves each rank the rows that CUDA needs, if the whole has them."""

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        rows = self.shapes[0][0]
        if self.labels[port][shard.dim] == "m" and not (isinstance(rows, int) and rows < _INT_MM_MIN_ROWS):
            unit = quotient(rows, product((shard.groups, shard.units)))
            if not isinstance(unit, int) or unit < _INT_MM_MIN_ROWS:
                return None
        return super().follow(port, shard)


@rule("_int_mm")
def integer_product(node: Node) -> Rule:
    """A program for the CPU may be run on CUDA too, so a split keeps each of CUDA's limits that the whole meets."""
    widths = zip("kn", node.arg(1).tensor.shape, strict=True)
    divides: dict[Hashable, Dim] = {
        label: count for label, width in widths if (count := quotient(width, _INT_MM_MULTIPLE))
    }
    return IntegerProduct(shapes_of(node), _product(node, 0), 2, ["k"], divides=divides)


@rule("addmm.default baddbmm.default addmv.default")
def addmm(node: Node) -> Rule:
    left, right, result = _product(node, 1)
    return einsum(node, {0: aligned(result, node.arg(0)), 1: left, 2: right}, [result], summed=["k"], added=0)


@rule("_grouped_mm")
@rule("grouped_mm_fallback", "transformers")
def experts(node: Node) -> Rule | None:
    """Runs of rows, each times its own expert's matrix. Every expert is split alike, and the rows stay whole."""
    weight = node.arg(1).tensor
    if weight.rank != 3:
        return None
    steps = {label: weight.sizes[dim] * weight.dtype.itemsize // _ALIGNMENT for dim, label in enumerate("kn", 1)}
    divides = steps if node.op.startswith("aten.") else {}
    return labelled(node, [[None, "k"], [None, "k", "n"], [None], [None, "n"]], ["k"], divides=divides)


@rule("outer")
def outer(node: Node) -> Rule:
    return labelled(node, [["m"], ["n"], ["m", "n"]])


@rule("einsum.default")
def equation(node: Node) -> Rule:
    inputs, arrow, output = node.arg("equation").replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))

    def spelt(term: str, rank: int) -> list[Hashable]:
        head, _, tail = term.partition("...")
        return [*head, *range(len(head) + len(tail) - rank, 0), *tail]

    terms = zip([*inputs.split(","), output], [*node.arg("tensors"), node.result], strict=True)
    labels = [spelt(term, value.tensor.rank) for term, value in terms]
    return labelled(node, labels, {label for term in labels for label in term} - set(labels[-1]))


@rule("conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d")
def convolution(node: Node) -> Rule:
    space: list[Hashable] = [None] * (rank_of(node, "weight") - 2)
    batch = ["b"] * (rank_of(node) - len(space) - 1)
    groups = node.arg("groups", 1)
    if groups != 1:
        image = [*batch, "g", *space]
        return einsum(node, {0: image, 1: ["g", None, *space], "bias": ["g"]}, [image], divides={"g": groups})
    is_transposed = "transpose" in node.op or node.arg("transposed", False)
    weight = ["k", "n", *space] if is_transposed else ["n", "k", *space]
    operands: dict[str | int, Labels] = {0: [*batch, "k", *space], 1: weight, "bias": ["n"]}
    return einsum(node, operands, [[*batch, "n", *space]], summed=["k"], added="bias")


@dataclass
class Attention(Rule):
    """Grouped-query attention. Key heads that do not divide stay whole, and a rank picks those that it needs."""

    split: Einsum
    shared: Einsum

    def follow(self, port: int, shard: Shard) -> Strategy | None:
        return self.split.follow(port, shard) or (None if shard.is_padded else self.shared.follow(port, shard))


@rule("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu")
def attention(node: Node) -> Rule:
    batch = all_but(node.results[0].tensor.rank - 2)
    query = None if node.arg("is_causal") else "l"

    def with_keys(keys: Labels, **options: object) -> Einsum:
        operands: dict[str | int, Labels] = {
            0: aligned([*batch, query, None], node.arg(0)),
            1: aligned([*keys, None, None], node.arg(1)),
            2: aligned([*keys, None, "v" if len(node.results) == 1 else None], node.arg(2)),
            "attn_mask": aligned([*batch, query, None], node.arg("attn_mask")),
        }
        results = [[*batch, query, operands[2][-1]], [*batch, query]][: len(node.results)]
        return einsum(node, operands, results, **options)  # type: ignore[arg-type]

    if not node.arg("enable_gqa", False) or not all(isinstance(node.arg(at).tensor.shape[-3], int) for at in range(3)):
        return with_keys(batch)
    return Attention(with_keys(batch), with_keys([*batch[:-1], None], plain=batch[-1:]))


@rule("embedding.default")
def embedding(node: Node) -> Rule:
    tokens = all_but(rank_of(node, 1))
    return labelled(node, [["v", "d"], tokens, [*tokens, "d"]], ["v"], plain=["v"])
