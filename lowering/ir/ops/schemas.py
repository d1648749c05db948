"""The schemas of PyTorch's ops, read from `schemas.txt`, which `python -m tests.ir.op_table` writes.

    aten.add_.Tensor(Tensor&! self, Tensor other, *, Scalar alpha=1) -> (Tensor) inplace pointwise

After a type, `&` says that a result may share the argument's memory, and `!` that the op writes to it. Defaults are
JSON. The lines are sorted, so an op is found by bisection, and only the lines that are asked for are parsed.

The table is of one release of PyTorch. A file from another may name ops, and arguments, that it lacks.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lowering.ir.types import DType, Layout, MemoryFormat

TABLE = Path(__file__).with_name("schemas.txt")

_ENUMS: dict[str, Any] = {"ScalarType": DType, "Layout": Layout, "MemoryFormat": MemoryFormat}
# What `torch.export` leaves in a Core ATen program besides the tagged ops: checks, sizes and control flow.
_BESIDES_CORE = (
    "aten._assert_", "aten.sym_constrain_range", "aten.sym_size.", "_operator.", "math.", "torch.sym_", "torch._sym_",
    "higher_order.cond", "higher_order.while_loop", "higher_order.map_impl", "higher_order.scan",
)  # fmt: skip


class Parameter(NamedTuple):
    name: str
    type: str  # as PyTorch spells it: "Tensor", "SymInt[2]", "ScalarType?", "Tensor?[]"
    has_default: bool
    default: Any  # as a node would hold it: a tuple for a list, a `DType` for a ScalarType
    is_keyword_only: bool
    is_written: bool
    is_aliased: bool  # a result may share its memory


class Schema(NamedTuple):
    op: str
    parameters: dict[str, Parameter]  # in order
    returns: tuple[str, ...]  # their types
    tags: frozenset[str]  # PyTorch's, with "random" for its nondeterministic_seeded, and "composite"

    @property
    def is_mutable(self) -> bool:
        return any(parameter.is_written for parameter in self.parameters.values())


@cache
def schema(op: str) -> Schema | None:
    """The schema of an overload, such as "aten.add.Tensor"; None if the table lacks it."""
    lines = _lines_from(f"{op}(")
    return _parse_schema(lines[0]) if lines else None


def overloads(packet: str) -> list[Schema]:
    """The schemas of a packet, such as "aten.add"."""
    return [_parse_schema(line) for line in _lines_from(f"{packet}.")]


def pure_names(name: str) -> tuple[str, str]:
    """By PyTorch's convention, the names of the ops that may compute what `add_` or `__iand__` writes."""
    stem = re.sub("^__i", "__", name) if name.startswith("__") else name.removesuffix("_")
    return f"{stem}_functional", stem


def packets_from(*prefixes: str) -> frozenset[str]:
    """The packets of the ops whose names start with one of these."""
    return frozenset(_packet_in(line) for prefix in prefixes for line in _lines_from(prefix))


def packets_that_view(prefix: str) -> frozenset[str]:
    """Those of `packets_from` with a result that may share the memory of an argument that is not written to."""
    return frozenset(_packet_in(line) for line in _lines_from(prefix) if "& " in line)


@cache
def is_core(op: str) -> bool:
    """Whether the op may stand in a Core ATen program, by PyTorch's own tags."""
    if op.startswith(_BESIDES_CORE):
        return True
    if not op.startswith("aten.") or (found := schema(op)) is None:
        return False
    if "view_copy" in found.tags and "_copy." in op:  # as ExecuTorch's Edge dialect spells a view
        return is_core(op.replace("_copy.", "."))
    return "core" in found.tags


@cache
def _read_lines() -> list[str]:
    return TABLE.read_text(encoding="ascii").splitlines()[1:]  # the first names the releases


def _lines_from(prefix: str) -> list[str]:
    lines = _read_lines()
    return lines[bisect_left(lines, prefix) : bisect_left(lines, prefix + "\x7f")]


def _packet_in(line: str) -> str:
    return line.partition("(")[0].rpartition(".")[0]


def _parse_schema(line: str) -> Schema:
    call, _, rest = line.partition(") -> (")
    op, _, listed = call.partition("(")
    returns, _, tags = rest.partition(")")
    parameters, is_keyword_only = {}, False
    for text in filter(None, listed.split(", ")):
        if text == "*":
            is_keyword_only = True
        else:
            parameter = _parse_parameter(text, is_keyword_only)
            parameters[parameter.name] = parameter
    return Schema(op, parameters, tuple(filter(None, returns.split(", "))), frozenset(tags.split()))


def _parse_parameter(text: str, is_keyword_only: bool) -> Parameter:
    declared, _, spelt = text.partition("=")
    marked, name = declared.split()
    type_name = marked.rstrip("&!")
    default = json.loads(spelt) if spelt else None
    if isinstance(default, list):
        default = tuple(default)
    elif default is not None and (enum := _ENUMS.get(type_name.rstrip("?"))):
        default = enum[default]
    return Parameter(name, type_name, bool(spelt), default, is_keyword_only, "!" in marked, "&" in marked)
