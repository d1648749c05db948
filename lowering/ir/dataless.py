"""Weights that were exported without data: on the meta device, or as fake tensors.

`torch.export.save` groups weights by the address of their storage, and these have none. So all those of one dtype
name one empty member, whether or not they are tied. A fake weight even keeps its device, and nothing marks it: only
that grouping and the sample inputs tell it from a real weight whose member was emptied.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from lowering.archive.blobs import Blob, MemoryBlob
from lowering.errors import BadInput
from lowering.ir import samples
from lowering.ir.graph import Value
from lowering.ir.program import InputKind, Program, Weight

FAKE_SUFFIX = "_fake"  # ends the name of each member that is written for a fake weight


def is_fake(weight: Weight) -> bool:
    return weight.lacks_data and weight.type is not None and weight.type.device.kind != "meta"


def separate(program: Program) -> None:
    """Give each storage without data a blob of its own, as those with data have. Refuse emptied weights."""
    lacking = {target: weight for target, weight in program.weights.items() if weight.lacks_data}
    if not lacking:
        return
    unmarked = {
        target: weight
        for target, weight in lacking.items()
        if is_fake(weight) and not weight.file_name.endswith(FAKE_SUFFIX)
    }
    if unmarked and not _were_saved_as_fakes(program, unmarked):
        target, weight = next(iter(unmarked.items()))
        raise BadInput(f"{program.label}: the weight {target} has 0 bytes, but {weight.type} needs {weight.nbytes}")
    for member in {weight.blob for weight in lacking.values()}:
        member.check()
    blobs = {target: MemoryBlob(b"") for target in lacking}
    ties = _find_ties(program)
    for target, weight in lacking.items():
        program.weights[target] = replace(weight, blob=blobs[ties.get(target, target)])


def _were_saved_as_fakes(program: Program, empty: dict[str, Weight]) -> bool:
    members = {(weight.is_constant, weight.type and weight.type.dtype, weight.blob) for weight in empty.values()}
    if len(members) > len({member[:2] for member in members}):
        return False
    # Real weights that start at one address are nearly always one tensor, which the graph reads under one name.
    at_start = {target: weight for target, weight in empty.items() if weight.type and weight.type.offset == 0}
    sizes = {(weight.blob, weight.nbytes) for weight in at_start.values()}
    if len(sizes) > len({blob for blob, _ in sizes}):
        return True
    if any(weight.is_parameter and weight.has_memory for weight in program.weights.values()):
        return False
    read = [spec.target for value, spec in program.inputs.items() if value.is_used and spec.target in at_start]
    readers: Counter[Blob] = Counter(at_start[target].blob for target in read)
    return any(count > 1 for count in readers.values()) or samples.are_fake(program)


def _find_ties(program: Program) -> dict[str, str]:
    """The weight that each unread one is tied to.

    Export reads a tied weight under one of its names. The module that holds it under another is then seen to read a
    stranger's weight, of the very type of its own unread one.
    """
    targets = {
        value: spec.target
        for value, spec in program.inputs.items()
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and program.weights[spec.target].lacks_data
    }
    borrowed: dict[str, list[Value]] = {}
    for value, target in targets.items():
        for module in {node.module for node in value.uses} - {target.rpartition(".")[0]}:
            borrowed.setdefault(module, []).append(value)
    ties = {}
    for value, target in targets.items():
        module, _, attribute = target.rpartition(".")
        if value.is_used or not module:  # the root reads the weights of its children as a matter of course
            continue
        alike = [
            targets[other]
            for other in borrowed.get(module, ())
            if program.weights[targets[other]].type == program.weights[target].type
            and not targets[other].startswith(f"{module}.")
        ]
        if alike:
            ties[target] = next((name for name in alike if name.rpartition(".")[2] == attribute), alike[0])
    return ties
