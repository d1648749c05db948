"""The types of values."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from lowering.archive import limits
from lowering.ir.codec.text import checked, decode_float, dumps, encode_float, identifier, variant
from lowering.ir.codec.text import parse as parse_json
from lowering.ir.expressions import Dim, Number, Sym, parse
from lowering.ir.types import Device, DType, Layout, TensorType


def decode_number(raw: Any) -> Number | Sym:
    tag, content = variant(raw)
    if tag == "as_expr":
        parse(checked(content["expr_str"], str))
        hint = content.get("hint") and decode_number(content["hint"])
        if not isinstance(hint, int | float | None):
            raise ValueError("a hint is not a number")
        return Sym(content["expr_str"], hint)
    return decode_float(content) if tag == "as_float" else checked(content, {"as_int": int, "as_bool": bool}[tag])


def encode_number(number: Number | Sym) -> dict[str, Any]:
    if isinstance(number, Sym):
        hint = None if number.hint is None else encode_number(number.hint)
        return {"as_expr": {"expr_str": number.text, "hint": hint}}
    if isinstance(number, float):
        return {"as_float": encode_float(number)}
    return {"as_bool" if isinstance(number, bool) else "as_int": number}


def decode_device(raw: Any) -> Device:
    index = raw.get("index")
    return Device(identifier(raw["type"]), None if index is None else checked(index, int))


def encode_device(device: Device) -> dict[str, Any]:
    return {"type": device.kind, "index": device.ordinal}


def _decode_size(raw: Any) -> Dim:
    size = decode_number(raw)
    example = (size.hint or 0) if isinstance(size, Sym) else size
    if type(example) is not int or not 0 <= example < 1 << 63:
        raise ValueError(f"a tensor has the size or stride {example}")
    return size  # type: ignore[return-value]


def _decode_tensor(raw: Any) -> TensorType:
    tensor = TensorType(
        DType(checked(raw["dtype"], int)),
        tuple(map(_decode_size, checked(raw["sizes"], list))),
        tuple(map(_decode_size, checked(raw["strides"], list))),
        _decode_size(raw["storage_offset"]),
        decode_device(raw["device"]),
        checked(raw["requires_grad"], bool),
        Layout(checked(raw["layout"], int)),
    )
    if len(tensor.strides) != tensor.rank:
        raise ValueError(f"a tensor of rank {tensor.rank} has {len(tensor.strides)} strides")
    if tensor.rank > limits.RANK or tensor.numel >= 1 << 63:
        raise ValueError(f"a tensor has over {limits.RANK} axes, or more elements than PyTorch can count")
    steps = zip((*tensor.shape, 1), (*tensor.strides, tensor.offset), strict=True)
    reach = sum(step * (max(size, 1) if type(size) is int else 1) for size, step in steps if type(step) is int)
    if reach >= 1 << 59:  # an element takes up to 16 bytes
        raise ValueError("a tensor's strides reach past any memory")
    return tensor


def _encode_tensor(tensor: TensorType) -> dict[str, Any]:
    return {
        "dtype": tensor.dtype.value,
        "sizes": [encode_number(size) for size in tensor.shape],
        "requires_grad": tensor.requires_grad,
        "device": encode_device(tensor.device),
        "strides": [encode_number(stride) for stride in tensor.strides],
        "storage_offset": encode_number(tensor.offset),
        "layout": tensor.layout.value,
    }


class TensorCodec:
    """A graph has few distinct tensor types, so each is converted once and shared.

    A type that holds more than is known here keeps its JSON, and is written as that but for the fields that changed.
    """

    def __init__(self) -> None:
        self._decoded: dict[bytes, TensorType] = {}
        self._encoded: dict[TensorType, msgspec.Raw] = {}

    def decode(self, text: bytes | msgspec.Raw) -> TensorType:
        key = bytes(text)
        if (tensor := self._decoded.get(key)) is None:
            tensor = _decode_tensor(raw := parse_json(key))
            if _encode_tensor(tensor) != raw:
                tensor = replace(tensor, unknown=dumps(raw))
            self._decoded[key] = tensor
        return tensor

    def encode(self, tensor: TensorType) -> msgspec.Raw:
        if (text := self._encoded.get(tensor)) is None:
            fields = _encode_tensor(tensor)
            if tensor.unknown:
                as_read = _encode_tensor(_decode_tensor(raw := parse_json(tensor.unknown)))
                fields = raw | {key: entry for key, entry in fields.items() if entry != as_read[key]}
            text = self._encoded[tensor] = msgspec.Raw(dumps(fields))
        return text
