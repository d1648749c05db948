"""Where there is time to be saved. It imports no torch."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterator
from itertools import groupby
from math import prod

from lowering.analysis.dependence import Dependence
from lowering.analysis.memory import Memory
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.leaves import strict_key
from lowering.ir.ops import effects, families
from lowering.ir.program import InputKind, Program
from lowering.ir.types import DType
from lowering.passes.tune import codes
from lowering.rewrite.folding.dependence import foldable_nodes
from lowering.support.sections import plural
from lowering.targets.fit import Fit

_BATCH_NORMS = ("aten.batch_norm.default", "aten._native_batch_norm_legit_no_training.default")
_FREE = effects.VIEWS | effects.MAYBE_VIEWS | families.SIZE_QUERIES  # of which a second costs nothing
_REPEATING = families.RESHAPES | families.CLONES | families.aten("unsqueeze expand slice")
_SCALING = families.CASTS | families.aten("mul div outer")
_WEIGHT_FORMS = (
    "quantized_decomposed.dequantize_per_channel.default",
    "quantized_decomposed.dequantize_per_channel_group.default",
)


def describe_work(fit: Fit) -> Iterator[str]:
    program, target = fit.program, fit.target
    if target.preferences.weight_kernel and (weights := fit.analyse(find_integer_weights)):
        is_lossy = target.preferences.weight_kernel == "dynamic"
        lossy = "; lossy: their inputs are split into two 8-bit parts" if is_lossy else ""
        yield f"{plural(len(weights), 'layer')} with integer weights can have a kernel of {target.name}{lossy}"
    if target.preferences.unsigned and (signed := fit.analyse(codes.find_signed)):
        yield f"the integer kernels of {target.name} want uint8, and {plural(len(signed), 'activation')} have int8"
    if target.preferences.unsigned and (signed := fit.analyse(codes.find_signed_weights)):
        yield f"on some CPUs the sums of {target.name} saturate with {plural(len(signed), 'weight')} in int8"
    if target.moves_codes and (codes.find_repeated(program) or any(map(codes.is_open_move, program.graph.walk()))):
        yield f"{target.name} would misread a repeated Q, or a move that lacks one"
    is_computed, avoided = fit.analyse(Dependence).is_computed, {ban.op for ban in target.preferences.avoids}
    nodes = (node for node in program.graph.walk() if node.op in avoided or node.packet in avoided)
    if slow := [node for node in nodes if target.preferences.is_slow(node, is_computed)]:
        yield f"{target.name} is slow at {plural(len(slow), 'node')}, such as {slow[0].site.op}"
    refused = [node for node in fit.objections if node.packet in families.ATTENTION]
    if refused and any(find_grouped_keys(node, fit.analyse(Memory.of)) for node in refused):
        yield "its attention copies grouped keys"
    if any(type(mask := node.arg("attn_mask", None)) is Value and not is_computed(mask) for node in refused):
        yield "its attention has a constant mask, which may hide nothing"
    if not target.takes_constants and _has_risky_constant(program):
        yield f"{target.name} can fail on weights outside state_dict"
    if target.preferences.folds and (constant := fit.analyse(_count_constant_work)):
        yield f"{target.name} would compute {plural(constant, 'constant node')} on every call"
    elif fit.analyse(computes_frequencies):
        yield "it computes constant frequencies, whose last bits a large angle would magnify"
    yield from fit.analyse(_describe_waste)


def _has_risky_constant(program: Program) -> bool:
    """A constant with several readers, or a non-persistent buffer beside a convolution."""
    if any(spec.kind is InputKind.CONSTANT and len(value.uses) > 1 for value, spec in program.inputs.items()):
        return True
    has_convolution = any(node.packet in families.CONVOLUTIONS for node in program.graph.walk())
    return has_convolution and not all(spec.persistent for spec in program.inputs.values())


def computes_frequencies(program: Program) -> bool:
    """Whether the angle of a sine or cosine is a product with a constant `exp`, as in a timestep embedding."""

    def find_exponentials(value: Value, steps: int) -> Iterator[Node]:
        if (node := value.producer) and node.packet == "aten.exp":
            yield node
        elif node and steps and (node.packet in _SCALING or node.packet in _FREE):
            for operand in node.operands:
                yield from find_exponentials(operand, steps - 1)

    waves = (node for node in program.graph if node.packet in ("aten.sin", "aten.cos"))
    found = {node for wave in waves for node in find_exponentials(wave.operands[0], 6)}
    return bool(found) and not found.isdisjoint(foldable_nodes(program))


def _count_constant_work(program: Program) -> int:
    """Weights that are kept narrow are meant to be widened on every call."""
    foldable = foldable_nodes(program)

    def is_widening(node: Node) -> bool:
        return node.packet in families.CASTS or node.op.startswith(families.QUANTIZING_PREFIXES)

    if any(is_widening(node) and node.operands[0] in program.inputs for node in foldable if node.operands):
        return sum(not node.operands for node in foldable)
    return sum(node.packet not in _FREE and bool(node.results) for node in foldable)


def _describe_waste(program: Program) -> list[str]:
    memory, nodes = Memory.of(program), list(program.graph.walk())
    counts = {
        "repeated node": sum(node.packet not in _FREE for node, _ in find_repeats(program, memory)),
        "batch norm to fold": sum(bool(find_normed_layer(program, memory, node)) for node in nodes),
        "transpose to cancel": sum(bool(find_earlier_permutation(node, memory)) for node in nodes),
        "gather that is a transpose": sum(bool(find_digits(program, memory, node)) for node in nodes),
        "magnitude that is squared again": sum(map(squares_a_root, nodes)),
    }
    return [
        f"it has {'a ' + what if count == 1 else f'{count:,} times a {what}'}"
        for what, count in counts.items()
        if count
    ]


def can_change(node: Node, memory: Memory) -> bool:
    """Whether nothing but its results' contents can tell the node from another that gives them."""
    values = (*node.operands, *node.results)
    return not node.annotations and not any(memory.is_pinned(value) or value.mentions for value in values)


def find_repeats(program: Program, memory: Memory) -> Iterator[tuple[Node, Node]]:
    """Each node that computes what an earlier one has, with that one. A dequantize op stays with each reader."""
    same: dict[Value, Value] = {}
    for graph in program.graph.graphs():
        first: dict[Hashable, Node] = {}
        for node in graph:
            if node.op.startswith(("aten.", "_operator.")) and node.results:
                key = (node.op, *(same.get(value, value) for value in node.operands))
                if (earlier := first.setdefault(key, node)) is not node:  # only then is it worth a closer look
                    first.setdefault((key, _spell_literals(earlier)), earlier)
                    earlier = first.setdefault((key, _spell_literals(node)), node)
                if earlier is not node and _can_share(node, earlier, memory):
                    same.update(zip(node.results, earlier.results, strict=True))
                    yield node, earlier


def _spell_literals(node: Node) -> Hashable:
    def spell(arg: object) -> Hashable:
        return tuple(map(spell, arg)) if type(arg) is tuple else "%" if type(arg) is Value else strict_key(arg)

    return tuple((argument.name, spell(argument.value)) for argument in node.arguments)


def _can_share(node: Node, earlier: Node, memory: Memory) -> bool:
    if not (effects.is_pure(node) and can_change(node, memory) and can_change(earlier, memory)):
        return False
    are_alike = [value.type for value in node.results] == [value.type for value in earlier.results]
    return are_alike and not any(map(memory.is_leaving, node.results))


def find_earlier_permutation(node: Node, memory: Memory) -> Node | None:
    """The permutation that this one directly follows."""
    earlier = node.operands[0].producer if node.packet in families.PERMUTATIONS else None
    if earlier is None or earlier.packet not in families.PERMUTATIONS:
        return None
    return earlier if can_change(node, memory) and can_change(earlier, memory) else None


def _is_fixed(program: Program, memory: Memory, value: Value) -> bool:
    """Whether it is a weight with data, that no call changes."""
    weight = program.weight_of(value)
    is_renewed = weight and any(spec.target == program.inputs[value].target for spec in program.outputs)
    return bool(weight and weight.data) and not memory.is_pinned(value) and not is_renewed


def find_normed_layer(program: Program, memory: Memory, node: Node) -> Node | None:
    """The convolution or linear layer that a batch norm can be folded into."""
    if node.op not in _BATCH_NORMS or node.arg("training", False) or any(value.is_used for value in node.results[1:]):
        return None
    x = node.operands[0]
    if (layer := x.producer) is None or len(x.uses) > 1 or x.mentions or node.annotations or layer.annotations:
        return None
    is_linear = layer.op == "aten.linear.default" and x.tensor.rank == 2
    if not is_linear and (layer.packet not in families.CONVOLUTIONS or layer.arg("transposed", False)):
        return None
    weight, stored = layer.arg("weight"), [*layer.operands[1:], *node.operands[1:]]
    if weight.tensor.rank != x.tensor.rank or len(weight.uses) > 1 or node.arg("running_mean") is None:
        return None
    is_plain = all(_is_fixed(program, memory, value) and value.tensor.dtype is DType.float32 for value in stored)
    return layer if is_plain else None


def find_grouped_keys(node: Node, memory: Memory) -> list[Value]:
    """The keys and values of an attention, before each head was repeated for its group of queries."""
    if node.op != "aten.scaled_dot_product_attention.default" or node.annotations or node.arg("enable_gqa"):
        return []
    found = [value for name in ("key", "value") if (value := _before_repeating(node.arg(name), memory))]
    return found if len(found) == 2 and found[0].tensor.shape[1] == found[1].tensor.shape[1] else []


def _before_repeating(heads: Value, memory: Memory) -> Value | None:
    """Each step must do no more than its part of (b, h, ...) to (b, h, 1, ...), (b, h, n, ...) and (b, h · n, ...)."""
    steps = [heads]
    while (node := steps[-1].producer) and node.packet in _REPEATING and can_change(node, memory):
        steps.append(node.operands[0])
        if node.packet == "aten.unsqueeze":
            break
    shapes = [shape for shape, _ in groupby(value.tensor.shape for value in reversed(steps))]
    if len(shapes) != 4 or len(shapes[0]) != 4 or len(shapes[2]) != 5:
        return None
    (batch, count, *rest), repeats = shapes[0], shapes[2][2]
    if type(count) is not int or type(repeats) is not int:
        return None
    expected = [(batch, count, 1, *rest), (batch, count, repeats, *rest), (batch, count * repeats, *rest)]
    return steps[-1] if shapes[1:] == expected else None


def squares_a_root(node: Node) -> bool:
    root = node.operands[0].producer if node.op in ("aten.pow.Tensor_Scalar", "aten.square.default") else None
    return root is not None and root.packet in ("aten.hypot", "aten.abs") and node.arg("exponent", 2) == 2


def find_digits(program: Program, memory: Memory, node: Node) -> tuple[int, list[tuple[int, int]]] | None:
    """If a gather by a stored index is a transpose in disguise: its axis, and the size and stride of each digit."""
    if node.op == "aten.index_select.default":
        dim, index = node.arg("dim"), node.arg("index")
    elif node.op == "aten.index.Tensor" and len(found := values_in(node.arg("indices"))) == 1:
        dim, index = node.arg("indices").index(found[0]), found[0]
    else:
        return None
    shape = node.operands[0].tensor.shape
    if not shape or index.tensor.shape != (shape[dim],) or not _is_fixed(program, memory, index):
        return None
    data = program.data_of(index)
    if (
        data.type.dtype not in (DType.int64, DType.int32)
        or data.type.nbytes != data.blob.size
        or not can_change(node, memory)
    ):
        return None
    digits = _factor(array("q" if data.type.dtype is DType.int64 else "i", bytes(data.blob.read())).tolist())
    return (dim % len(shape), digits) if digits and len(digits) + len(shape) <= 6 else None


def _factor(places: list[int]) -> list[tuple[int, int]]:
    """The outermost digit comes first. Empty unless the places are a permutation of digits."""
    digits, made = list[tuple[int, int]](), [0]
    while len(made) < len(places):
        block, stride = len(made), places[len(made)]
        size = next((at for at, place in enumerate(places[::block]) if place != at * stride), -(-len(places) // block))
        if size < 2:
            return []
        digits.insert(0, (size, stride))
        made = [place + at * stride for at in range(size) for place in made]
    by_stride = sorted(digits, key=lambda digit: digit[1])
    tiles = all(stride == prod(size for size, _ in by_stride[:at]) for at, (_, stride) in enumerate(by_stride))
    return digits if made == places and tiles else []


def find_integer_weights(program: Program) -> list[Node]:
    """The linear layers that read floats, and a weight that is dequantized for them."""
    is_computed, found = Dependence(program).is_computed, []
    for node in program.graph:
        if node.op == "aten.linear.default" and (weight := node.operands[1].producer) and weight.op in _WEIGHT_FORMS:
            x = node.operands[0]
            is_float = x.tensor.dtype is DType.float32 and not (x.producer and x.producer.op in families.DEQUANTIZE)
            if is_float and weight.arg("axis", 0) == 0 and not is_computed(weight.result):
                found.append(node)
    return found
