"""Tensors as the runtimes take and give them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from lowering.ir.types import DType


def to_array(item: Any) -> Any:
    tensor = torch.as_tensor(item)
    if tensor.dtype == torch.bfloat16:  # NumPy has none
        tensor = tensor.float()
    return tensor.contiguous().numpy()


def to_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array))


def dtype_of(array_type: Any) -> DType | None:
    return DType.__members__.get(np.dtype(array_type).name)


def fake_inputs(program: ExportedProgram) -> list[Any]:
    """What export knew of each input: a fake tensor, or a symbolic number."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    return [placeholders[name].meta["val"] for name in program.graph_signature.user_inputs]


def example_size(size: int | torch.SymInt) -> int:
    """`int` would fix the symbol."""
    return size if isinstance(size, int) else int(size.node.hint)
