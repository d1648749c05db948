"""Real tensors and torch's literals, to and from the IR's. Tensors are always on the CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from lowering.archive.blobs import MemoryBlob
from lowering.errors import CannotLower
from lowering.ir.graph import Value
from lowering.ir.program import Data
from lowering.ir.types import CPU, Device, DType, Layout, MemoryFormat, TensorType
from lowering.ir.views import inverse

_TO_TORCH: dict[Any, Any] = {
    member: getattr(torch, member.name)
    for enum in (DType, Layout, MemoryFormat)
    for member in enum
    if hasattr(torch, member.name)
}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def to_torch(code: DType | Layout | MemoryFormat) -> Any:
    if code not in _TO_TORCH:
        raise CannotLower(f"this PyTorch does not know the {type(code).__name__} {code}")
    return _TO_TORCH[code]


def from_torch(code: torch.dtype | torch.layout | torch.memory_format) -> Any:
    if code not in _FROM_TORCH:
        raise CannotLower(f"{code} cannot be stored in a .pt2 file")
    return _FROM_TORCH[code]


def to_tensor(data: Data, memory: Any = None) -> torch.Tensor:
    """A tensor over the data, mapped from disk where possible. Writes to it do not reach the file.

    Tensors made over one `memory`, from `data.blob.map()`, alias each other.
    """
    tensor_type = data.type
    dtype = to_torch(tensor_type.dtype)
    if not tensor_type.numel:
        return torch.empty(tensor_type.sizes, dtype=dtype)
    memory = data.blob.map() if memory is None else memory
    flat = torch.frombuffer(memory, dtype=dtype, count=len(memory) // dtype.itemsize)
    return flat.as_strided(tensor_type.shape, tensor_type.strides, tensor_type.offset)  # type: ignore[arg-type]


def bytes_of(tensor: torch.Tensor) -> bytes:
    """A tensor's elements in row-major order."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.numel() else b""


def type_of(tensor: torch.Tensor, device: Device = CPU) -> TensorType:
    return TensorType(from_torch(tensor.dtype), tuple(tensor.shape), tensor.stride(), 0, device)


def types_of(inputs: Mapping[Value, Any]) -> dict[Value, Any]:
    """Each tensor as its type, as `ir.acceptance` takes inputs."""
    return {value: type_of(given) if isinstance(given, torch.Tensor) else given for value, given in inputs.items()}


def to_data(tensor: torch.Tensor, device: Device = CPU) -> Data:
    """A contiguous copy, labelled as living on `device`."""
    return Data(TensorType.dense(from_torch(tensor.dtype), tuple(tensor.shape), device), MemoryBlob(bytes_of(tensor)))


def to_data_like(tensor: torch.Tensor, like: TensorType) -> Data:
    """A dense copy on the device of `like`, whose axes lie in memory in the order that those of `like` do."""
    dense, blob = to_data(tensor.permute(like.axis_order), like.device)
    return Data(dense.permuted(inverse(like.axis_order)), blob)
