"""Lower `torch.export` programs. The names in `__all__` are the public API; every submodule is private."""

from __future__ import annotations

import signal as _signal
import sys as _sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Outputs are staged with POSIX locks and renames, and cleaned up on POSIX signals.
if _sys.platform == "win32" or not hasattr(_signal, "SIGHUP"):
    raise ImportError("lower-model needs Linux or macOS; on Windows, run it in WSL")

# Each name is imported when first used, so that the command starts without torch.
_HOME = {
    "load": "api",
    "lower": "api",
    "save": "api",
    "verify": "api",
    "graph_pass": "passes.custom",
    "qparams": "passes.qdq.exported",
    "complex_rule": "passes.complex.extension",
    "rule": "rewrite.extension",
    "Complex": "passes.complex.number",
    "grid_tensors": "authoring.grids.api",
    "export_tower": "authoring.towers",
    "shard_tensor": "authoring.marker",
    "Program": "ir.program",
    "LoweringError": "errors",
    "BadInput": "errors",
    "CannotLower": "errors",
}
__all__ = [
    "BadInput",
    "CannotLower",
    "Complex",
    "LoweringError",
    "Program",
    "complex_rule",
    "export_tower",
    "graph_pass",
    "grid_tensors",
    "load",
    "lower",
    "qparams",
    "rule",
    "runtime",
    "save",
    "shard_tensor",
    "verify",
]

if TYPE_CHECKING:
    from lowering import runtime
    from lowering.api import load, lower, save, verify
    from lowering.authoring.grids.api import grid_tensors
    from lowering.authoring.marker import shard_tensor
    from lowering.authoring.towers import export_tower
    from lowering.errors import BadInput, CannotLower, LoweringError
    from lowering.ir.program import Program
    from lowering.passes.complex.extension import complex_rule
    from lowering.passes.complex.number import Complex
    from lowering.passes.custom import graph_pass
    from lowering.passes.qdq.exported import qparams
    from lowering.rewrite.extension import rule


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return import_module("lowering.runtime")
    if name not in _HOME:
        raise AttributeError(f"module 'lowering' has no attribute {name!r}")
    return getattr(import_module(f"lowering.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
