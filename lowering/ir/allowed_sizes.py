"""The values of a dynamic size that the guards really allow, which may be far fewer than its range says."""

from __future__ import annotations

from lowering.errors import BadInput
from lowering.ir import acceptance, signature
from lowering.ir.call_text import range_text
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import map_expressions

_TRIED = 256  # sizes on either side of the sample's
_LISTED = 6


def describe(program: Program, symbol: str) -> str:
    """Empty if the guards allow all that were tried. The other sizes stay as in the samples."""
    sample = bind_sizes((value.type, None) for value in program.user_inputs)
    if not program.guards or symbol not in sample:
        return ""
    low, high = program.ranges.get(symbol, (None, None))
    first, last = max(low or 0, 2, sample[symbol] - _TRIED), min(high or 2**62, sample[symbol] + _TRIED)
    allowed = [size for size in range(first, last + 1) if _accepts(program, sample | {symbol: size})]
    if len(allowed) == last + 1 - first:
        return ""
    steps = {after - before for before, after in zip(allowed, allowed[1:], strict=False)}
    if len(steps) == 1 and len(allowed) > 2:
        (step,) = steps
        start = allowed[0] if allowed[0] - step >= first or first <= max(low or 0, 2) else None
        end = allowed[-1] if allowed[-1] + step <= last or last == high else high
        kind = "" if step == 1 else f"multiples of {step}" + (f" plus {rest}" if (rest := allowed[0] % step) else "")
        return ", ".join(filter(None, [kind, range_text(start, end) if start or end else ""]))
    listed = ", ".join(map(str, allowed[:_LISTED])) + (", ..." if allowed[_LISTED:] else "")
    return f"{listed or 'none'} (of {first} to {last})"


def _accepts(program: Program, sizes: dict[str, int]) -> bool:
    tensors = (value for value in program.user_inputs if value.is_tensor)
    try:
        given = {value: map_expressions(value.type, lambda size: size.substitute(sizes)) for value in tensors}
        return not any(acceptance.out_of_range(program, sizes)) and not signature.failed_guards(program, given)
    except BadInput:  # as for a guard that divides by zero at this size
        return False
