"""Write weights as a safetensors file. The library's own writer needs every tensor in memory at once."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import Any

from lowering.analysis.structure.frozen import name_frozen
from lowering.analysis.structure.selection import Selection
from lowering.analysis.structure.stacks import Structure
from lowering.archive.staging import staged_file
from lowering.errors import CannotLower
from lowering.ir import elements
from lowering.ir.codec.safetensors import DTYPE_NAMES, METADATA
from lowering.ir.program import Data, Program
from lowering.ir.types import Layout
from lowering.support.sections import Section, Table, plural, size_text


def export(
    program: Program,
    path: str | os.PathLike[str],
    *,
    only: Sequence[str] = (),
    skip: Sequence[str] = (),
    state_dict: bool = False,
    tied_once: bool = False,
) -> Section:
    """Write the file, and say what is in it."""
    tensors: dict[str, Data] = {}
    objects: list[str] = []
    for model in program.models:
        for target in _select_weights(model, only, skip):
            name, weight = f"{model.name}.{target}" if program.others else target, model.weights[target]
            if weight.type is None and weight.is_constant:
                objects += [] if state_dict else [name]
            elif not (state_dict and weight.is_constant):
                tensors[name] = _read_weight(model, target)
    pairs = [name for name, data in tensors.items() if data.type.is_complex and data.type.dtype not in DTYPE_NAMES]
    tensors |= {name: tensors[name].as_pairs() for name in pairs}
    first = {data.identity: name for name, data in reversed(tensors.items())}
    tied = {name: to for name, data in tensors.items() if (to := first[data.identity]) != name and data.type.numel}
    written = {name: data for name, data in tensors.items() if not (tied_once and name in tied)}
    size = _write(written, path, (tied if tied_once else {}) | {"format": "pt"})
    lines = [f"{plural(len(written), 'tensor')}, {size_text(size)}"]
    lines += (f"{name} is tied to {to}, and is {'left out' if tied_once else 'a copy'}" for name, to in tied.items())
    lines += (f"{name} is written as real pairs: safetensors lacks its dtype" for name in pairs)
    lines += (f"{name} is left out: it is an object, not a tensor" for name in objects)
    frozen = {name: layer for name, layer in name_frozen(program).items() if name in written}
    table = Table("Frozen weights", ["key", "is"], list(frozen.items()))
    facts = {"frozen": frozen, "output": os.fspath(path), "tensors": list(written), "bytes": size}
    return Section(f"Wrote {path}", lines, [table], facts | {"tied": tied, "as_pairs": pairs, "objects": objects})


def _select_weights(program: Program, only: Sequence[str], skip: Sequence[str]) -> list[str]:
    if not only and not skip:
        return list(program.weights)
    structure = Structure(program)
    wanted, unwanted = Selection(program, structure, only, "--only"), Selection(program, structure, skip, "--skip")
    return [
        program.inputs[value].target
        for scope in structure.scopes.root.walk()
        for value in scope.weights
        if not only or wanted.has_scope(scope) or wanted.has_weight(value)
        if not (unwanted.has_scope(scope) or unwanted.has_weight(value))
    ]


def _read_weight(program: Program, target: str) -> Data:
    weight, why = program.weights[target], ""
    if weight.type is None or weight.is_pickled:
        why = "it is a pickled tensor subclass, which is never opened"
    elif weight.lacks_data:
        why = f"{weight.absence}, and has no data"
    elif weight.type.layout is not Layout.strided or not (weight.type.dtype in DTYPE_NAMES or weight.type.is_complex):
        why = f"safetensors has no form for {weight.type.layout} {weight.type.dtype}"
    elif target != METADATA:
        return Data(weight.type, weight.blob)
    raise CannotLower(
        f"cannot write the weight {target}: {why or 'safetensors reserves that name'}",
        hint=f"--skip {target} writes the others",
    )


def _write(tensors: dict[str, Data], path: str | os.PathLike[str], metadata: dict[str, str]) -> int:
    """The widest dtypes come first, so that every tensor is aligned with no gap before it."""
    ordered = sorted(tensors.items(), key=lambda entry: -entry[1].type.dtype.itemsize)
    header: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name, (tensor, _) in ordered:
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.sizes, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with staged_file(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, data in ordered:
            file.writelines(elements.row_major(data))
        return file.tell()
