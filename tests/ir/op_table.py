"""Writes `lowering/ir/ops/schemas.txt` from PyTorch's registry: `python -m tests.ir.op_table`."""

import importlib
import json
from importlib.metadata import version

import torch

from lowering.ir.ops import schemas

NAMESPACES = ("aten::", "prims::", "quantized_decomposed::", "torchao::")
TYPE_NAMES = {"Int": "int", "Float": "float", "Bool": "bool", "String": "str", "Number": "Scalar"}
RENAMED_TAGS = {"nondeterministic_seeded": "random"}
UNUSED_TAGS = ("pt2_compliant_tag", "generated")
MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")  # in c10's order


def registered_ops():
    """Each overload that the dispatcher knows. TorchScript's own builtins are not among them."""
    for module in ("torch.ao.quantization.fx._decomposed", "torchao"):
        importlib.import_module(module)
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith(NAMESPACES) and "::_test_" not in name:
            namespace, _, rest = name.partition("::")
            packet, _, overload = rest.partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def spell_type(jit_type, length=None):
    kind = jit_type.kind().removesuffix("Type").removesuffix("Obj")
    if kind == "Optional":
        return f"{spell_type(jit_type.getElementType(), length)}?"
    if kind == "List":
        return f"{spell_type(jit_type.getElementType())}[{length or ''}]"
    return TYPE_NAMES.get(kind, kind)


def spell_default(default, type_name):
    """A schema gives a dtype or a memory format as its number in c10, which is not its number in a file."""
    if default is not None and type_name.startswith("ScalarType"):
        default = str(torch.ops.aten.empty.memory_format([0], dtype=default).dtype).removeprefix("torch.")
    elif default is not None and type_name.startswith("MemoryFormat"):
        default = MEMORY_FORMATS[default]
    return json.dumps(default, separators=(",", ":"))


def spell_parameter(formal, schema):
    type_name, marks = spell_type(formal.real_type, formal.N), ""
    if formal.alias_info is not None:
        # The sets of a list's elements are hidden from Python, so a list on either side may be a match.
        own = formal.alias_info.before_set
        returned = [result.alias_info.before_set for result in schema.returns if result.alias_info is not None]
        marks += "&" if any(own & names or not own or not names for names in returned) else ""
        marks += "!" if formal.alias_info.is_write else ""
    default = f"={spell_default(formal.default_value, type_name)}" if formal.has_default_value() else ""
    return f"{type_name}{marks} {formal.name}{default}"


def spell_op(op):
    schema = op._schema
    positional = [spell_parameter(formal, schema) for formal in schema.arguments if not formal.kwarg_only]
    keywords = [spell_parameter(formal, schema) for formal in schema.arguments if formal.kwarg_only]
    parameters = ", ".join([*positional, "*", *keywords] if keywords else positional)
    returns = ", ".join(spell_type(result.real_type) for result in schema.returns)
    tags = {RENAMED_TAGS.get(tag.name, tag.name) for tag in op.tags if tag.name not in UNUSED_TAGS}
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        tags.add("composite")
    return " ".join([f"{op}({parameters}) -> ({returns})", *sorted(tags)])


def heading():
    releases = ", ".join(f"{package} {version(package).partition('+')[0]}" for package in ("torch", "torchao"))
    return f"# Written by `python -m tests.ir.op_table` from {releases}"


if __name__ == "__main__":
    lines = [heading(), *sorted(map(spell_op, registered_ops()))]
    schemas.TABLE.write_text("\n".join(lines) + "\n", encoding="ascii")
