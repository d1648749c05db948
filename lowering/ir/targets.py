"""What a node may call, told from the name alone."""

from __future__ import annotations

from lowering.ir.graph import op_of

_ARITHMETIC = "eq ne le ge lt gt neg pos mul add sub floordiv mod pow truediv and_ or_ xor lshift rshift"
# These and `VMAP` are the only functions outside the operator registry that are ever called.
ON_NUMBERS = frozenset(
    [
        *(f"_operator.{name}" for name in _ARITHMETIC.split()),
        *(f"math.{name}" for name in ("trunc", "floor", "ceil")),
        *(f"torch.sym_{name}" for name in "not int float ite max min sqrt".split()),
        "torch._sym_sqrt",
    ]
)
_VMAP = "_vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim _remove_batch_dim lazy_load_decompositions"
VMAP = tuple(f"torch._functorch.predispatch.{name}" for name in _VMAP.split())
OPENS_VMAP, CLOSES_VMAP = VMAP[:2]
COLLECTIVES = "_c10d_functional."
_FILES = ("aten.from_file.", "aten.save.", "aten.load.", "debugprims.")
# Collectives, devices, profilers and the TorchScript and Python interpreters.
_PROCESS = (
    "c10d", "_c10d", "_dtensor.", "symm_mem.", "profiler.", "prim.", "inductor.", "streams.", "cuda.", "export.",
    "higher_order.",
)  # fmt: skip


def is_operator(target: str) -> bool:
    """Whether a target, as the file spells it, can only name a registered operator or a function listed here."""
    if target in ON_NUMBERS or target in VMAP or target == "_operator.getitem":
        return True
    op = op_of(target)
    parts = op.split(".")
    if op == target or len(parts) != (2 if parts[0] == "higher_order" else 3):
        return False
    return not parts[0].startswith("__") and not parts[-1].startswith("__")


def touches_files(target: str) -> bool:
    return op_of(target).startswith(_FILES)


def reaches_outside(op: str) -> bool:
    return op.startswith(_FILES + _PROCESS)
