"""Which result of the candidate stands for which of the original: outputs, and the buffers and inputs written."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from lowering.bridge import tensors
from lowering.bridge.interpreter import RunError, RunResult
from lowering.ir.call_text import output_names, range_text, tree_text
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value, values_in
from lowering.ir.program import Program
from lowering.support.sections import plural
from lowering.tools.verification.candidate import Candidate
from lowering.tools.verification.closeness import is_same
from lowering.tools.verification.inputs import Case

_UNBOUNDED = (None, None)


class Pair(NamedTuple):
    name: str
    expected: Any
    actual: Any
    problem: str = ""  # why the two cannot be compared


def _labels(program: Program) -> list[str]:
    return [f"output {name}" for name in output_names(program)]


class Pairing:
    def __init__(self, reference: Program, candidate: Candidate) -> None:
        self._reference, self._candidate = reference, candidate
        self._ours = self._theirs = _labels(reference)
        if candidate.folder is None and sorted(names := _labels(candidate.program)) == sorted(self._ours):
            self._theirs = names
        self._renamed = {name: value.name for name, value in candidate.sources.items()}
        self._weights = {reference.inputs[value].target: value for value in reference.weight_inputs}

    def named(self, outcome: RunResult) -> dict[str, Any]:
        """The original's results."""
        mutated = {f"mutated {name}": item for name, item in outcome.mutated.items()}
        return dict(zip(self._ours, outcome.outputs, strict=True)) | mutated

    def pairs(self, case: Case, expected: RunResult, actual: RunResult) -> list[Pair]:
        """What only one of the two writes is compared with its contents before the call."""
        if len(actual.outputs) != len(expected.outputs):
            raise RunError(f"it has {plural(len(actual.outputs), 'output')}, not {len(expected.outputs)}")
        outputs = dict(zip(self._theirs, actual.outputs, strict=True))
        pairs = [Pair(name, item, outputs[name]) for name, item in zip(self._ours, expected.outputs, strict=True)]
        if self._candidate.is_converted:
            pairs = list(map(_narrow_doubles, pairs))
        mutated = {self._renamed.get(name, name): item for name, item in actual.mutated.items()}
        given = {value.name: item for value, item in case.inputs.items()}
        stored = self._reference.weights
        written = {stored[name].blob for name in expected.mutated if name in stored}
        for name in {**expected.mutated, **mutated}:
            if name not in expected.mutated and name in stored and stored[name].blob in written:
                continue  # another name for memory that is compared under the name written to
            if name in stored and self._candidate.is_converted and name not in mutated:
                continue
            before = given.get(name)
            if name in self._weights and not (name in expected.mutated and name in mutated):
                before = tensors.to_tensor(self._reference.data_of(self._weights[name]))
            if name in expected.mutated or before is not None:
                pairs.append(Pair(f"mutated {name}", expected.mutated.get(name, before), mutated.get(name, before)))
            elif self._has_changed(name, mutated[name]):
                pairs.append(Pair(f"mutated {name}", None, mutated[name], "is state that the original lacks"))
        return pairs

    def _has_changed(self, target: str, contents: Any) -> bool:
        """A write that may reach one of the candidate's weights need not do so."""
        weights = (program.weights[target] for program in self._candidate.programs() if target in program.weights)
        data = next((weight.data for weight in weights), None)
        return data is None or not is_same(tensors.to_tensor(data), contents)

    def values_of(self, name: str) -> list[Value]:
        """The candidate's values that hold a result."""
        program = self._candidate.program
        if name in self._theirs:
            return values_in(program.user_outputs[self._theirs.index(name)])
        target = name.removeprefix("mutated ")
        targets = {target, *(theirs for theirs, ours in self._renamed.items() if ours == target)}
        outputs = zip(program.graph.outputs, program.outputs, strict=True)
        written = values_in([arg for arg, spec in outputs if spec.target in targets])
        return written or [value for value, spec in program.inputs.items() if (spec.target or value.name) in targets]

    def notes(self) -> list[str]:
        """Differences that a caller may meet, and that no run here shows."""
        reference, program = self._reference, self._candidate.program
        if self._candidate.folder is not None:
            return []
        notes = list(self._candidate.notes)
        if reference.out_tree.size == program.out_tree.size and reference.out_tree != program.out_tree:
            notes.append(f"it returns {tree_text(program.out_tree)}, not {tree_text(reference.out_tree)}")
        for value in program.user_inputs:
            if (source := self._candidate.sources.get(value.name)) and source.is_tensor and value.is_tensor:
                for dim, (old, new) in enumerate(zip(source.tensor.shape, value.tensor.shape, strict=False)):
                    was, now = reference.ranges.get(str(old), _UNBOUNDED), program.ranges.get(str(new), _UNBOUNDED)
                    if isinstance(old, Sym) and isinstance(new, Sym) and _is_narrower(now, was):
                        where = f"dimension {dim} of {source.name}"
                        notes.append(f"{where} must be {range_text(*now)}, where it could be {range_text(*was)}")
        return notes


def _narrow_doubles(pair: Pair) -> Pair:
    """A format that has no float64 is held to float32's tolerance."""
    dtypes = getattr(pair.expected, "dtype", None), getattr(pair.actual, "dtype", None)
    return pair._replace(expected=pair.expected.float()) if dtypes == (torch.float64, torch.float32) else pair


def _is_narrower(new: tuple[int | None, int | None], old: tuple[int | None, int | None]) -> bool:
    return (new[0] or 0) > max(old[0] or 0, 2) or (new[1] is not None and (old[1] is None or new[1] < old[1]))
