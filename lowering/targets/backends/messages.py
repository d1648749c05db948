"""What the parent and the child tell each other."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from lowering.ir.types import DType


class Conversion(NamedTuple):
    source: Path  # the cleaned copy
    destination: Path
    inputs: list[str]
    outputs: list[str]
    methods: dict[str, Path]  # for a file with several methods: the copy of each model, the first included
    ops: list[str]  # which must be registered before the copy is loaded
    has_marks: bool = False  # of encodings, which are to be taken out and told


class Port(NamedTuple):
    """An input or output, as a back end's file declares it."""

    name: str  # empty in a format that has no names
    dtype: DType | None = None  # None for what is no tensor, or is not declared
    shape: tuple[int | None, ...] = ()  # None for a size that may change
    most: tuple[int | None, ...] = ()  # the largest that each size may be, in a format that plans its memory


class Interface(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]


class Refusal(NamedTuple):
    """An exception in the child, and the origin of the fx node that it was raised at, if that is known."""

    line: str
    node: str = ""
    module: str = ""
    stack_trace: str = ""
