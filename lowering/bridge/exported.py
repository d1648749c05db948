"""A live `ExportedProgram` to a `Program` and back, through PyTorch's own serializer."""

from __future__ import annotations

import copy
import io
from typing import Any

import torch
from torch.export import ExportedProgram

from lowering.archive.reader import Source
from lowering.bridge import edge
from lowering.ir import storage
from lowering.ir.program import Program


def _resolved(item: Any) -> Any:
    if not isinstance(item, torch.Tensor) or not (item.is_conj() or item.is_neg()):
        return item
    plain = item.detach().resolve_conj().resolve_neg()
    return torch.nn.Parameter(plain, item.requires_grad) if isinstance(item, torch.nn.Parameter) else plain


def from_exported(exported: ExportedProgram) -> Program:
    """Stock save writes wrong values for a weight with a lazy conjugation or negation, so those are applied."""
    exported = edge.to_aten(exported) if edge.is_edge(exported) else copy.copy(exported)
    exported._state_dict = {name: _resolved(item) for name, item in exported.state_dict.items()}
    exported._constants = {name: _resolved(item) for name, item in exported.constants.items()}
    buffer = io.BytesIO()
    torch.export.save(exported, buffer)
    return storage.read(Source("the program", buffer.getbuffer()))


def to_exported(program: Program, original: ExportedProgram | None = None) -> ExportedProgram:
    """Only for a program that came from `from_exported(original)`: stock load runs what a stranger's file holds."""
    buffer = io.BytesIO()
    storage.write(program, buffer)
    buffer.seek(0)
    exported = torch.export.load(buffer)
    return edge.from_aten(exported, original) if original and edge.is_edge(original) else exported
