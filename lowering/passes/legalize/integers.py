"""Show that a program's int64 values fit in int32, assuming as little as possible of its inputs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from lowering.errors import CannotLower, Problem
from lowering.ir import ops, samples
from lowering.ir.graph import Node, Value
from lowering.ir.program import Data, Program
from lowering.ir.types import DType
from lowering.rewrite.ranges import Range, Ranges, range_of_data, range_of_dtype

_INT32 = range_of_dtype(DType.int32)
_MOST_BITS, _LEAST_BITS = 31, 10  # an assumption that leaves an input fewer bits is no use to anyone
_INDICES = (DType.int64, DType.int32)  # an earlier round may have narrowed the input
_SIZES = None  # among the inputs, stands for all dynamic sizes
Bits = Mapping[Value | None, int]


def prove_fit(program: Program, values: Sequence[Value]) -> tuple[list[str], list[str]]:
    """Return what is assumed: that things fit in int32, and anything stricter. Or raise `CannotLower`."""
    narrowed = set(values)
    inputs = [value for value in program.user_inputs if value.is_tensor and value.tensor.dtype in _INDICES]
    least: dict[Value | None, int] = {_SIZES: _LEAST_BITS} | dict.fromkeys(inputs, _LEAST_BITS)
    for value, sample in samples.read(program).items():
        if value in least and isinstance(sample, Data):
            low, high = range_of_data(sample)
            if not _INT32.holds(Range(low, high)):
                raise CannotLower(f"the sample of the input {value.name} holds a number that does not fit in int32")
            least[value] = max(_LEAST_BITS, int(max(high, -low - 1)).bit_length())
        if value.is_tensor:
            least[_SIZES] = max(least[_SIZES], max(value.tensor.sizes, default=0).bit_length())

    def holds(bits: Bits) -> bool:
        return not any(_find_overflows(program, values, narrowed, _assume(program, bits)))

    if problems := list(_find_overflows(program, values, narrowed, _assume(program, least))):
        hint = "clamp them in the model; or, if they follow from constants alone, put -p fold first"
        raise CannotLower("cannot show that every int64 value fits in int32", problems=problems, hint=hint)
    choices = [{key: max(most, low) for key, low in least.items()} for most in range(_MOST_BITS, _LEAST_BITS - 1, -1)]
    bits = choices[0] if holds(choices[0]) else choices[bisect_left(choices, True, key=holds)]
    for key in least:  # the bound may be there for the sake of only some
        if bits[key] < _MOST_BITS and holds(freer := bits | {key: _MOST_BITS}):
            bits = freer
    ranges = _assume(program, bits)
    ranges.of(tuple(values))
    named = {
        f"every element of the input {value.name}": bits[value]
        for value in inputs
        if value.tensor.dtype is DType.int64 or bits[value] < _MOST_BITS
    }
    named |= {"every dynamic size": bits[_SIZES]} if ranges.capped else {}
    return (
        [f"it is assumed that {name} fits in int32" for name, count in named.items() if count >= _MOST_BITS],
        [
            f"int32 is enough only while {name} is below {2**count:,} in magnitude"
            for name, count in named.items()
            if count < _MOST_BITS
        ],
    )


def _assume(program: Program, bits: Bits) -> Ranges:
    assumed = {value: Range(-(2**count), 2**count - 1) for value, count in bits.items() if value is not None}
    return Ranges(program, assumed, 2 ** bits[_SIZES] - 1)


def _find_overflows(
    program: Program, values: Sequence[Value], narrowed: set[Value], ranges: Ranges
) -> Iterator[Problem]:
    """Only where each starts: what follows from one that does not fit goes unsaid."""

    def fits(arg: object) -> bool:
        return _INT32.holds(ranges.of(arg))

    for value in values:
        if fits(value):
            continue
        if (node := value.producer) is None:
            spec = program.inputs.get(value)
            name = f"the weight {spec.target}" if spec else f"{value.name}, which a loop carries,"
            yield Problem(f"{name} may hold numbers beyond int32")
        elif all(fits(operand) for operand in node.operands if operand in narrowed):
            yield Problem(f"{node.site.op} may give numbers beyond int32", node.site)
    for node in dict.fromkeys(user for value in values for user in value.uses):
        is_whole = all(not value.is_tensor or "float" not in value.tensor.dtype.name for value in node.results)
        if is_whole and not all(map(fits, _find_numbers(node))) and all(fits(v) for v in node.results if v in narrowed):
            yield Problem(f"{node.site.op} takes a number beyond int32", node.site)


def _find_numbers(node: Node) -> Iterator[object]:
    """The integers that the op converts to its operand's dtype."""
    schema = ops.schema(node.op)
    for name, arg in node.all_arguments().items() if schema else ():
        is_integer = type(arg) is int or (type(arg) is Value and getattr(arg.type, "kind", "") == "int")
        if (
            is_integer
            and schema
            and name in schema.parameters
            and schema.parameters[name].type.startswith(("Scalar", "Tensor"))
        ):
            yield arg
