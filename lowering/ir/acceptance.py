"""Which inputs a program accepts. A tensor is given as its static type, and anything else as it is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from lowering.ir import signature
from lowering.ir.call_text import range_text
from lowering.ir.expressions import Dim, Number, Sym, depends_on_data, evaluate, parse, symbols_of
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import LiteralType, ScalarType, TensorType, map_expressions


def sizes_of(given: Mapping[Value, Any]) -> dict[str, int]:
    """The symbols that these inputs fix."""
    pairs: list[Any] = []
    for value, actual in given.items():
        if value.is_tensor and isinstance(actual, TensorType) and actual.rank == value.tensor.rank:
            pairs.append((value.type, actual.shape))
        elif type(actual) is int and not value.is_tensor:
            pairs.append((value.type, [actual]))
    return bind_sizes(pairs)


def fits(value: Value, actual: Any, sizes: Mapping[str, int]) -> bool:
    """A size with a symbol that `sizes` lacks may be anything."""

    def agrees(size: Sym | Number, found: Any) -> bool:
        if isinstance(size, Sym):
            return not size.symbols <= sizes.keys() or bool(size.evaluate(sizes) == found)
        return bool(size == found)

    value_type = value.type
    if isinstance(value_type, LiteralType):
        return repr(value_type.value) == repr(actual)
    if isinstance(value_type, ScalarType):
        return not isinstance(actual, TensorType) and agrees(value_type.value, actual)
    if not isinstance(value_type, TensorType):
        return not isinstance(actual, TensorType)
    if not isinstance(actual, TensorType) or (actual.dtype, actual.rank) != (value_type.dtype, value_type.rank):
        return False
    return all(map(agrees, value_type.shape, actual.shape))


def out_of_range(program: Program, sizes: Mapping[str, int]) -> Iterator[tuple[str, Number]]:
    """The keys of `program.ranges` that these sizes break, each with its value."""
    for key, (low, high) in program.ranges.items():
        if symbols_of(parse(key)) <= sizes.keys():
            size = evaluate(parse(key), sizes)
            # Export writes 2 as the least of any dynamic size, and accepts 0 and 1 all the same.
            if (low is not None and low > 2 and size < low) or (high is not None and size > high):
                yield key, size


def can_be_equal(program: Program, first: Dim, second: Dim) -> bool:
    """False if two sizes differ at the sample's sizes, or at each of some others that the program accepts.

    They are not compared as expressions, since two spellings may be equal only under the program's guards.
    """
    if first == second or type(first) is type(second) is int:
        return first == second
    symbols = [size.symbols if isinstance(size, Sym) else frozenset() for size in (first, second)]
    if any(map(depends_on_data, symbols[0] ^ symbols[1])):  # nothing says how such a size relates to the others
        return True

    def agree(sizes: Mapping[str, int]) -> bool:
        return len({size.evaluate(sizes) if isinstance(size, Sym) else size for size in (first, second)}) == 1

    def is_accepted(sizes: Mapping[str, int]) -> bool:
        tensors = (value for value in program.user_inputs if value.is_tensor)
        given = {value: map_expressions(value.type, lambda size: size.substitute(sizes)) for value in tensors}
        return not any(out_of_range(program, sizes)) and not signature.failed_guards(program, given)

    sample = bind_sizes((value.type, None) for value in program.graph.inputs)
    unsampled = {name: max(program.ranges.get(name, (0,))[0] or 0, 2) for name in symbols[0] | symbols[1]}
    if unsampled.keys() <= sample.keys() and not agree(sample):
        return False
    start = unsampled | sample
    # Each symbol moves by a step of its own. The larger steps keep remainders, which guards often fix.
    steps = (1, 2, 4, 8, 16, 48, 720)
    moved = ({name: size + step * at for at, (name, size) in enumerate(start.items(), 1)} for step in steps)
    others = [sizes for sizes in moved if is_accepted(sizes)]
    return not others or any(map(agree, others))


def misfit(program: Program, given: Mapping[Value, Any]) -> str:
    """Why the program does not accept these inputs; empty if it does."""
    sizes = sizes_of(given)
    for value, actual in given.items():
        if not fits(value, actual, sizes):
            shape = getattr(value.type, "shape", ())
            symbols = sorted({name for size in shape for name in getattr(size, "symbols", ())})
            where = ", ".join(f"{symbol} = {sizes[symbol]}" for symbol in symbols if symbol in sizes)
            return f"its input {value.name} is {value.type}{f' with {where}' if where else ''}, not {actual}"
    for key, size in out_of_range(program, sizes):
        return f"the size {key} is {size}, and must be {range_text(*program.ranges[key])}"
    return next((f"its guard {guard} fails" for guard in signature.failed_guards(program, given)), "")
