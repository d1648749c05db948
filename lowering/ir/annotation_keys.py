"""Keys of annotations that code outside the pass which writes them has to respect."""

QPARAMS = "qdq"  # on a node whose results or operands are quantized, even if its Q/DQ nodes were folded away
LENT_STATE = "lent_state"  # on a stage: the `weights` that it stores and a later stage writes
