"""One rule for each op. It says which splits of the operands and results go together, in either direction."""

from lowering.analysis.sharding.rules import (
    elementwise,  # noqa: F401
    indexing,  # noqa: F401
    products,  # noqa: F401
    quantized,  # noqa: F401
    reductions,  # noqa: F401
    views,  # noqa: F401
)
from lowering.analysis.sharding.rules.table import rule_of

__all__ = ["rule_of"]
