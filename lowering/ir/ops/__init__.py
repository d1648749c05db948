"""What is known of ops without torch: their schemas here, then `effects`, `families`, and `lookup` for rules."""

from lowering.ir.ops.schemas import Parameter, Schema, is_core, overloads, pure_names, schema

__all__ = ["Parameter", "Schema", "is_core", "overloads", "pure_names", "schema"]
