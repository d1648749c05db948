"""Bounds on what a file may ask of the reader. Each is well above any real model; docs/files.md lists them."""

JSON_BYTES = 1 << 30
PICKLE_BYTES = 16 << 20
TRANSFER_BYTES = 1 << 30  # in one read or write: macOS refuses 2 GiB or more, where Linux does a part
NAME_BYTES = 4096
# A member may inflate further than this only by the allowance, and by what the shapes of its tensors need.
INFLATION = 300
INFLATION_ALLOWANCE = 16 << 20
NESTING = 64
RANK = 256
EXPRESSION_CHARS = 100_000
EXPRESSION_TERMS = 10_000
GUARD_NESTING = 200  # a sum of many sizes nests as deep as it is long
INTEGER_BITS = 4096
