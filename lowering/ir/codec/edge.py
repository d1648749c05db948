"""`torch.export.save` knows no schema for an op of ExecuTorch's Edge dialect, and leaves its arguments unnamed.

The table of ops supplies the names, so that passes can read such a node like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from lowering.ir import ops
from lowering.ir.graph import Argument, op_of


class Implied(str):
    """A name that the file leaves out, and that is left out again when it is written."""

    __slots__ = ()


@cache
def names_of(op: str) -> Sequence[Implied]:
    """Return the names of the op's positional arguments, or none if the table lacks the op."""
    if op.startswith("dim_order_ops."):
        return [Implied("self")]
    # ExecuTorch adds overloads of its own, such as `quantize_per_tensor.out`, with the default's arguments.
    schema = ops.schema(op) or ops.schema(f"{op.rpartition('.')[0]}.default")
    parameters = schema.parameters.values() if schema else ()
    return [Implied(parameter.name) for parameter in parameters if not parameter.is_keyword_only]


def named(target: str, arguments: list[Argument]) -> list[Argument]:
    if not target.startswith("executorch."):
        return arguments
    pairs = zip(arguments, names_of(op_of(target)), strict=False)
    known = [argument if argument.name else argument._replace(name=name) for argument, name in pairs]
    return known + arguments[len(known) :]


def spelling(name: str) -> str:
    return "" if type(name) is Implied else name
