"""Arguments, which the file spells as a union tagged by kind: `{"as_ints": [2, 3]}`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lowering.ir.codec.text import checked, decode_float, encode_float, identifier, shallow, variant
from lowering.ir.codec.types import decode_device, encode_device
from lowering.ir.graph import Arg, Opaque, Operator, Value
from lowering.ir.types import Device, DType, Layout, LiteralType, MemoryFormat, ObjectType, ScalarType, TensorType

Lookup = Callable[[str], Value]

_ELEMENT_OF = {
    "as_tensors": "as_tensor", "as_ints": "as_int", "as_floats": "as_float", "as_strings": "as_string",
    "as_bools": "as_bool", "as_sym_ints": "as_sym_int", "as_sym_bools": "as_sym_bool",
    "as_sym_floats": "as_sym_float", "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors", "as_int_lists": "as_ints", "as_float_lists": "as_floats",
}  # fmt: skip
_LIST_OF = {element: tag for tag, element in _ELEMENT_OF.items()}
_PLAIN: dict[str, type] = {"as_int": int, "as_bool": bool, "as_string": str}
_CODES: dict[str, Any] = {"as_scalar_type": DType, "as_memory_format": MemoryFormat, "as_layout": Layout}
_TAG_OF: dict[type, str] = {
    **{python_type: tag for tag, python_type in (_PLAIN | _CODES).items()},
    type(None): "as_none", float: "as_float", complex: "as_complex", Device: "as_device",
    Operator: "as_operator", dict: "as_string_to_argument",
}  # fmt: skip


def decode(tag: str, raw: Any, lookup: Lookup) -> Arg:
    if tag in ("as_tensor", "as_custom_obj"):
        return lookup(raw["name"])
    if tag in _PLAIN:
        return checked(raw, _PLAIN[tag])
    if tag in _ELEMENT_OF:
        element = _ELEMENT_OF[tag]
        return tuple([decode(element, item, lookup) for item in checked(raw, list)])
    if tag in _CODES:
        return _CODES[tag](checked(raw, int))
    match tag:
        case "as_name":
            return lookup(raw)
        case "as_none":
            return None
        case "as_float":
            return decode_float(raw)
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return decode(*variant(raw), lookup)
        case "as_device":
            return decode_device(raw)
        case "as_complex":
            return complex(decode_float(raw["real"]), decode_float(raw["imag"]))
        case "as_operator":
            return Operator(decode_target(raw))
        case "as_string_to_argument":
            return {key: decode(*variant(item), lookup) for key, item in shallow(raw).items()}
        case "as_graph":
            raise ValueError("a subgraph is not the argument of a node")
    return Opaque({tag: shallow(raw)}, tuple(_named_in(raw, lookup)))


def decode_target(raw: Any) -> str:
    for part in checked(raw, str).removeprefix("#").replace(":", ".").split("."):
        identifier(part or "_")
    return str(raw)


def _named_in(raw: Any, lookup: Lookup) -> list[Value]:
    if isinstance(raw, list):
        return [value for item in raw for value in _named_in(item, lookup)]
    if not isinstance(raw, dict):
        return []
    try:
        return [lookup(raw.get("as_name") or raw["name"])]
    except (KeyError, ValueError, TypeError):
        return _named_in(list(raw.values()), lookup)


def tag_of(arg: Arg) -> str:
    if type(arg) is Value:
        value_type = arg.type
        if isinstance(value_type, TensorType):
            return "as_tensor"
        if isinstance(value_type, ScalarType):
            return f"as_sym_{value_type.kind}"
        return "as_custom_obj" if isinstance(value_type, ObjectType) else _TAG_OF[type(value_type.value)]
    if type(arg) is not tuple:
        return _TAG_OF[type(arg)]
    tags = {tag_of(item) for item in arg if item != ()}
    if "as_none" in tags:
        return "as_optional_tensors"
    if len(tags) > 1 and all(type(item) is Value for item in arg):
        return "as_tensors"  # as PyTorch spells the mixed operands of a higher-order op
    if tags & {"as_sym_int", "as_sym_float"} and tags & {"as_float", "as_sym_float"}:
        return "as_sym_floats"
    for tag in ("as_sym_int", "as_sym_bool", "as_float", "as_floats", "as_int"):
        if tag in tags:
            return _LIST_OF[tag]
    (tag,) = tags or {"as_ints" if arg else "as_int"}
    return _LIST_OF[tag]


def encode(arg: Arg, tag: str | None = None) -> dict[str, Any]:
    if type(arg) is Value and type(arg.type) is TensorType and tag is None:
        return {"as_tensor": {"name": arg.name}}
    if type(arg) is Opaque:
        return dict(arg.raw)
    tag = tag or tag_of(arg)
    return {tag: _content(tag, arg)}


def _content(tag: str, arg: Arg) -> Any:
    if tag == "as_tensor":
        return {"name": arg.name}
    if type(arg) is Value and isinstance(arg.type, LiteralType):
        arg = arg.type.value
    if tag in _PLAIN:
        return arg
    if tag in _ELEMENT_OF:
        element = _ELEMENT_OF[tag]
        return [_content(element, item) for item in arg]
    if tag in _CODES:
        return arg.value
    match tag:
        case "as_none":
            return True
        case "as_float":
            return encode_float(arg)
        case "as_sym_int" | "as_sym_bool" | "as_sym_float":
            return {"as_name": arg.name} if type(arg) is Value else encode(arg, tag.replace("sym_", ""))
        case "as_optional_tensor":
            return encode(arg, "as_none" if arg is None else "as_tensor")
        case "as_custom_obj":
            return {"name": arg.name, "class_fqn": arg.type.class_name}
        case "as_device":
            return encode_device(arg)
        case "as_complex":
            return {"real": encode_float(arg.real), "imag": encode_float(arg.imag)}
        case "as_operator":
            return arg.target
    return {key: encode(item) for key, item in arg.items()}
