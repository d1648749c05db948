"""Which weights were added, removed, renamed, retyped or given other values."""

from __future__ import annotations

from collections.abc import Callable

from lowering.archive.blobs import Blob
from lowering.ir.listing import Listing
from lowering.ir.program import InputKind, Program, Weight
from lowering.tools.diff.alignment import Alignment
from lowering.tools.diff.contents import same_bytes
from lowering.tools.diff.results import WeightChange


def compare(alignment: Alignment, is_wanted: Callable[[str], bool], *, quick: bool) -> list[WeightChange]:
    """With `quick`, no weight is read: the CRCs that the archives state are believed."""
    old, new = _Weights(alignment.old), _Weights(alignment.new)
    origins = {name: former for former, name in alignment.weights.items()}
    gone = (name for name in old.all if name not in alignment.weights and is_wanted(name))
    found = [WeightChange(name, "removed", old.type(name), None) for name in gone]
    ties = _changed_ties(old, new, origins)
    for name, weight in new.all.items():
        if (former := origins.get(name)) is None:
            found += [WeightChange(name, "added", None, new.type(name))] if is_wanted(name) else []
            continue
        if not (is_wanted(name) or is_wanted(former)):
            continue
        if former != name:
            found.append(WeightChange(name, "renamed", former, name))
        before, after = old.type(former), new.type(name)
        if before == after and not _is_equal(old.all[former], weight, quick):
            distance = "" if quick else _describe_distance(old.all[former], weight)
            found.append(WeightChange(name, "value", before, after, distance))
        if old.role(former) != new.role(name):
            before, after = f"{before}, {old.role(former)}", f"{after}, {new.role(name)}"
        if before != after or name in ties:
            found.append(WeightChange(name, "retyped", before, after, ties.get(name, "")))
    return found


class _Weights:
    def __init__(self, program: Program) -> None:
        self.all = program.weights
        self._inputs = {spec.target: (value, spec) for value, spec in program.inputs.items()}
        self._spell = Listing(str)
        self._types: dict[int, str] = {}

    def type(self, name: str) -> str:
        weight = self.all[name]
        if weight.type is None:
            return "object"
        if id(weight.type) not in self._types:
            self._types[id(weight.type)] = self._spell.stored_type(weight.type)
        return self._types[id(weight.type)] + (" pickled" if weight.is_pickled else "")

    def role(self, name: str) -> str:
        if name not in self._inputs:
            return "not an input"
        weight, (value, spec) = self.all[name], self._inputs[name]
        is_frozen = spec.kind is InputKind.PARAMETER and weight.type and not weight.type.requires_grad
        role = (
            ("frozen " if is_frozen else "") + ("" if spec.persistent else "non-persistent ") + spec.kind.name.lower()
        )
        if weight.type is None or self._spell.type(value.type) != self._spell.type(weight.type):
            role += f" of the type {self._spell.type(value.type)}"
        unknown = {**weight.unknown, **spec.unknown}
        return f"{role} {self._spell.data(unknown)}" if unknown else role


def _changed_ties(old: _Weights, new: _Weights, origins: dict[str, str]) -> dict[str, str]:
    """The weights that share memory with another than they did, or at another distance."""
    firsts: dict[tuple[int, Blob], tuple[str, int]] = {}
    found = {}
    for name, former in origins.items():
        if old.all[former].lacks_data or new.all[name].lacks_data:  # the file does not record their ties
            continue
        ties = []
        for side, weight in enumerate((old.all[former], new.all[name])):
            offset = _start(weight)
            first, start = firsts.setdefault((side, weight.blob), (name, offset))
            ties.append((first, offset - start) if weight.blob.size else (name, 0))
        if ties[0] != ties[1]:
            is_alone = ties[1][0] == name
            found[name] = f"no longer tied to {ties[0][0]}" if is_alone else f"now tied to {ties[1][0]}"
    return found


def _start(weight: Weight) -> int:
    if weight.type is None or weight.is_pickled or not isinstance(weight.type.offset, int):
        return 0
    return weight.type.offset * weight.type.dtype.itemsize


def _span(weight: Weight) -> range:
    """The bytes of its blob that a weight lies in."""
    tensor, size = weight.type, weight.blob.size
    return range(size) if tensor is None or weight.is_pickled else range(_start(weight), min(tensor.extent, size))


def _is_equal(old: Weight, new: Weight, quick: bool) -> bool:
    if quick and (old.blob.size, old.type and old.type.offset) == (new.blob.size, new.type and new.type.offset):
        return old.blob is new.blob or old.blob.checksum() == new.blob.checksum()
    return same_bytes(old.blob, new.blob, (_span(old), _span(new)))


def _describe_distance(old: Weight, new: Weight) -> str:
    from lowering.tools.diff import distance

    if old.lacks_data or new.lacks_data:
        return "no longer has data" if new.lacks_data else "had no data"
    return distance.describe(old, new)
