"""Put the tensors in, and move the program to its device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial

from lowering.analysis.layouts import has_strides_of_a_kernel
from lowering.archive.blobs import CHUNK_BYTES, Bytes, ComputedBlob, MemoryBlob
from lowering.ir import devices, elements, samples, views
from lowering.ir.program import Data, Program
from lowering.ir.types import FLOATING, Device, DType, TensorType
from lowering.rewrite.editor import Editor


def fill(program: Program, found: Mapping[str, Data], dropped: Collection[str]) -> Counter[tuple[DType, DType]]:
    """Return how many weights were converted, by the two dtypes. The program's dtype holds."""
    converted, made = Counter[tuple[DType, DType]](), dict[tuple[Data, DType], Data]()
    program.remove_weights(value for value in program.weight_inputs if program.inputs[value].target in dropped)
    with Editor(program) as editor:
        for value in program.weight_inputs:
            if (data := found.get(target := program.inputs[value].target)) is None:
                continue
            old = value.tensor
            if (data, old.dtype) not in made:
                made[data, old.dtype] = data if data.type.dtype is old.dtype else _convert(data, old.dtype)
                converted.update([(data.type.dtype, old.dtype)] if data.type.dtype is not old.dtype else [])
            dense, blob = made[data, old.dtype]
            stored = program.weights[target].type or old
            program.set_weight(value, Data(replace(stored, strides=dense.strides, offset=0), blob))
            program.weights[target] = replace(program.weights[target], file_name="")
            value.type = replace(old, strides=dense.strides, offset=0)
            editor.note_strides(value, old)
    return converted


def _convert(data: Data, dtype: DType) -> Data:
    dense = TensorType.dense(dtype, data.type.shape)
    return Data(dense, ComputedBlob(dense.nbytes, partial(_convert_pieces, data, dtype)))


def _convert_pieces(data: Data, dtype: DType) -> Iterator[Bytes]:
    import torch

    from lowering.bridge import tensors

    for piece in elements.pieces(data, CHUNK_BYTES):
        yield tensors.bytes_of(
            torch.frombuffer(piece, dtype=tensors.to_torch(data.type.dtype)).to(tensors.to_torch(dtype))
        )


def move(program: Program, device: Device) -> int:
    """Return how many sample inputs had to be made up. What a program keeps on the CPU beside a device stays there."""
    kinds = {value.tensor.device.kind for value in program.graph.inputs if value.is_tensor}
    devices.move(program, lambda old: device if old.kind != "cpu" or kinds == {"cpu"} else old)
    for node in program.graph.walk():  # another device's attention lays its result out otherwise
        if node.packet == "aten.view" and has_strides_of_a_kernel(node.operands[0]):
            views.loosen(node)
    stored, changed, made = samples.read(program), {}, 0
    for position, value in enumerate(program.user_inputs if program.samples.size else ()):
        if isinstance(leaf := stored.get(value), Data):
            changed[position] = Data(replace(leaf.type, device=value.tensor.device), leaf.blob)
        elif value.is_tensor:
            dense = TensorType.dense(value.tensor.dtype, value.tensor.sizes, value.tensor.device)
            element = int(dense.dtype not in FLOATING and not dense.is_complex).to_bytes(dense.dtype.itemsize, "little")
            changed[position], made = Data(dense, MemoryBlob(element * dense.numel)), made + 1
    program.samples = samples.edit(program, changed)
    return made
