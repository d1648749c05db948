"""One rule for each op. It says which splits of the operands and results go together, in either direction."""

from lowering.analysis.sharding.rules import elementwise, indexing, products, quantized, reductions, views  # noqa: F401
from lowering.analysis.sharding.rules.table import rule_of

__all__ = ["rule_of"]
