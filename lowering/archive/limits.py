"""Bounds on what a file may ask of the reader. Each is well above any real model."""

JSON_BYTES = 1 << 30
SMALL_MEMBER_BYTES = 1 << 20
PICKLE_BYTES = 16 << 20
NESTING = 64
EXPRESSION_CHARS = 100_000
EXPONENT = 64
INTEGER_BITS = 4096
