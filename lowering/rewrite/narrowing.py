"""Give values a narrower dtype, along with the weights, samples and dtype arguments that go with them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from lowering.archive.blobs import Blob
from lowering.bridge import tensors
from lowering.errors import CannotLower, Problem
from lowering.ir import samples, signature
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects, families
from lowering.ir.program import Data, Program
from lowering.ir.types import DType, TensorType
from lowering.rewrite.editor import Editor

_DOUBLES = (DType.float64, DType.complex128)


def narrow(
    editor: Editor,
    dtypes: Mapping[DType, DType],
    values: Collection[Value],
    *,
    keep_inputs: Collection[Value] = (),
    keep_outputs: bool = False,
) -> None:
    """Give each of `values` the dtype that `dtypes` has for its own.

    The caller chooses values so that every op on them still gives the dtype that its result is labelled with.
    The user's inputs in `keep_inputs` keep their dtype, and are cast as they come in. With `keep_outputs`, what the
    user gets is cast back as it leaves.
    """
    program = editor.program
    returned = [out.tensor.dtype if type(out) is Value and out.is_tensor else None for out in program.graph.outputs]
    nodes = {node: None for value in values for node in (value.producer, *value.uses) if node}
    with editor.sharing.retyping(nodes):
        for node in nodes:
            _narrow_arguments(node, dtypes)
        _narrow_values(editor, dtypes, values, set(keep_inputs))
    if keep_outputs:
        program.graph.outputs = [
            editor.call(_cast, output, dtype, before=program.graph.sink, like=output.producer)
            if type(output) is Value and dtype and output.tensor.dtype is not dtype and not spec.target
            else output
            for output, dtype, spec in zip(program.graph.outputs, returned, program.outputs, strict=True)
        ]


def _cast(x: torch.Tensor, dtype: Any) -> torch.Tensor:
    return x.to(dtype)


def _narrow_arguments(node: Node, dtypes: Mapping[DType, DType]) -> None:
    if node.op == "output" or node.subgraphs:
        return
    if not effects.is_known(node) or node.op in families.BITCASTS:
        held = (value.tensor.dtype for value in (*node.operands, *node.results) if value.is_tensor)
        wide = next(dtype for dtype in held if dtype in dtypes)
        needed = "doubles" if wide in _DOUBLES else f"{wide.name} values"
        raise CannotLower("cannot truncate", problems=[Problem(f"{node.site.op} needs its {needed}", node.site)])
    for argument in node.arguments:
        if type(argument.value) is DType and argument.value in dtypes:
            node.set_arg(argument.name, dtypes[argument.value])
    if node.packet == "aten.float_power" and node.result.tensor.dtype in dtypes:  # it always gives doubles
        node.retarget(node.op.replace("float_power", "pow"))


def _narrow_values(editor: Editor, dtypes: Mapping[DType, DType], values: Collection[Value], kept: set[Value]) -> None:
    program, written = editor.program, editor.memory.written_inputs()
    _check_ties(program, written, set(values))
    stored = samples.read(program) if set(program.user_inputs).intersection(values) else {}
    changed: dict[Value, Any] = {}
    converted: dict[Data, Data] = {}
    for value in values:
        dtype = dtypes[value.tensor.dtype]
        if value in kept:
            if value in written:
                raise CannotLower(f"cannot truncate {value.name}: the program writes to this input")
            cast = editor.call(_cast, value, dtype, before=program.graph.first)
            value.replace_uses(cast, keep=[cast.producer])
            value.replacement = None
        elif program.weight_of(value):
            data, name = program.data_of(value), program.inputs[value].target
            program.set_weight(value, converted.setdefault(data, _narrow_data(data, dtype, name)))
        else:
            value.type = replace(value.tensor, dtype=dtype)
            if isinstance(sample := stored.get(value), Data):
                changed[value] = _narrow_data(sample, dtype, value.name)
    narrowed = set(values) - kept
    changed |= samples.retype_dataless(program, narrowed, lambda wide: replace(wide, dtype=dtypes[wide.dtype]))
    signature.set_samples(program, changed)


def _check_ties(program: Program, written: set[Value], narrowed: set[Value]) -> None:
    """Only equal weights stay tied. Other views of a weight's memory would no longer see what is written to it."""
    first: dict[Blob, tuple[Value, TensorType | None]] = {}
    for value in program.graph.inputs:
        if value in written and value.is_used and (weight := program.weight_of(value)):
            other, other_type = first.setdefault(weight.blob, (value, weight.type))
            if (pair := {value, other}) & narrowed and (other_type != weight.type or not pair <= narrowed):
                names = f"{program.inputs[other].target} and {program.inputs[value].target}"
                raise CannotLower(f"cannot truncate {names}: they share memory that the program writes to")


def _narrow_data(data: Data, dtype: DType, name: str) -> Data:
    wide = tensors.to_tensor(data)
    narrowed = wide.to(tensors.to_torch(dtype))
    is_integer = not (narrowed.is_floating_point() or narrowed.is_complex())
    overflows = narrowed.to(wide.dtype) != wide if is_integer else narrowed.isinf() & ~wide.isinf()
    if overflows.any():
        part = str(narrowed.dtype.to_real()).removeprefix("torch.")
        raise CannotLower(f"cannot truncate {name}: it holds a value beyond the range of {part}")
    dense, blob = tensors.to_data_like(narrowed, data.type)
    return Data(replace(data.type, dtype=dense.dtype, strides=dense.strides, offset=0), blob)
