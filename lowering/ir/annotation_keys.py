"""Keys of annotations that code outside the pass which writes them has to respect."""

QPARAMS = "qdq"  # on a node whose results or operands are quantized, even if its Q/DQ nodes were folded away
