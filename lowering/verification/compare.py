"""Run a reference program and a candidate, which may have another signature or be a folder of programs."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lowering import bundle, history
from lowering.bridge import tensor_files, tensors
from lowering.bridge.interpreter import Interpreter, Outcome, RunError
from lowering.errors import BadInput, CannotLower
from lowering.ir import signature, storage
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.passes import registry
from lowering.verification import closeness, inputs
from lowering.verification.closeness import Tolerance
from lowering.verification.inputs import Inputs
from lowering.verification.results import Comparison, Verification


class _Candidate:
    """The program under test, and how the reference's inputs become its own."""

    def __init__(self, source: Program | Path) -> None:
        self._source = source
        if isinstance(source, Program):
            self.program = source
            self.dtypes = {it.name: it.tensor.dtype if it.is_tensor else None for it in source.user_inputs}
        else:
            self._manifest = bundle.read_manifest(source)
            self.program = storage.load(source / self._manifest["files"][0])
            self.dtypes = {it["name"]: DType.__members__.get(it["dtype"]) for it in self._manifest["inputs"]}

    def run(self, items: list[Any]) -> Outcome:
        items = [_converted(item, dtype) for item, dtype in zip(items, self.dtypes.values(), strict=True)]
        if isinstance(self._source, Path):
            runner = import_module(f"lowering.runtime.{self._manifest['kind']}")
            outcome: Outcome = _seeded(runner.interpret, self._source, self._manifest, items)
            return outcome
        if why := inputs.misfit(self.program, dict(zip(self.program.user_inputs, items, strict=True))):
            raise RunError(why)
        return _run(self.program, items)


def _converted(item: Any, dtype: DType | None) -> Any:
    if not isinstance(item, torch.Tensor) or dtype is None:
        return item
    item, wanted = item.clone(), tensors.to_torch(dtype)
    if item.is_complex() and wanted.is_floating_point:
        return torch.view_as_real(item).to(wanted)
    if wanted.is_complex and item.is_floating_point() and item.shape[-1:] == (2,):
        return torch.view_as_complex(item.contiguous()).to(wanted)
    return item.float() if (item.dtype, wanted) == (torch.float64, torch.float32) else item


def _seeded(function: Any, *args: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return function(*args)


def _run(program: Program, items: list[Any]) -> Outcome:
    copies = [item.clone() if isinstance(item, torch.Tensor) else item for item in items]
    outcome: Outcome = _seeded(Interpreter().run, program, copies)
    return outcome


def verify(
    reference: Program,
    candidate: Program | Path,
    *,
    inputs: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> Verification:
    given = tensor_files.read(inputs) if isinstance(inputs, str | os.PathLike) else inputs or {}
    if isinstance(candidate, Program) and atol is None and rtol is None:
        for kind in registry.recorded_in(reference, candidate):
            before, after = kind.undo(reference), kind.undo(candidate)
            if (undone := before or after) and not (before and after):
                pair = (undone[0], candidate) if before else (reference, undone[0])
                return _verify_undone(reference, candidate, pair, undone[1], given)
    return _Verifier(reference, _Candidate(candidate), atol, rtol).verify(given)


def _verify_undone(
    reference: Program, candidate: Program, undone: tuple[Program, Program], how: str, given: Mapping[str, Any]
) -> Verification:
    """One of the two had a step such as folding Q/DQ nodes. Without it they must agree, and with it both must run."""
    result = _Verifier(undone[0], _Candidate(undone[1]), None, None).verify(given)
    if not result and (plain := _Verifier(reference, _Candidate(candidate), None, None).verify(given)):
        return plain  # a folded program and the float model, say
    as_they_are = _Verifier(reference, _Candidate(candidate), math.inf, 0).verify(given)
    result.comparisons += (row for row in as_they_are.comparisons if not row.ok and row not in result.comparisons)
    drift = max((row.relative_error for row in as_they_are.comparisons), default=0)
    result.notes.append(f"compared {how}; as they are, the programs differ by a relative error of {drift:.2g}")
    return result


class _Verifier:
    def __init__(self, reference: Program, candidate: _Candidate, atol: float | None, rtol: float | None) -> None:
        self._reference, self._candidate = reference, candidate
        bound = max(0, history.error_bound(candidate.program) - history.error_bound(reference))
        self._tolerance = Tolerance(atol, rtol, bound)
        self._result = Verification(error_bound=bound if atol is None and rtol is None else 0)
        names = {value.name for value in reference.user_inputs}
        self._bound = {name: it for name, it in signature.bound_inputs(candidate.program).items() if name in names}

    def verify(self, given: Mapping[str, Any]) -> Verification:
        reference = self._reference
        bound = {name: inputs.of_leaf(leaf) for name, leaf in self._bound.items()}
        label, first = inputs.first_inputs(reference, {**given, **bound})
        label = label if given or not bound else "the sample and bound inputs"
        if why := inputs.misfit(reference, first):
            raise BadInput(f"{reference.label} does not accept {label}: {why}")
        try:
            self._compare(label, first, _run(reference, [first[value] for value in reference.user_inputs]))
        except RunError as error:
            hint = "give it valid inputs with --inputs FILE.safetensors"
            raise CannotLower(f"{reference.label} fails on {label}", problems=error.problems, hint=hint) from error
        fixed = inputs.sizes_of({value: item for value, item in first.items() if value.name in bound})
        for symbol in sorted(inputs.sizes_of(first).keys() - fixed.keys()) if self._result else ():
            self._try_another_size(first, symbol)
        return self._result

    def _try_another_size(self, first: Inputs, symbol: str) -> None:
        reference = self._reference
        for size, other in inputs.at_other_sizes(reference, first, symbol):
            try:
                expected = _run(reference, [other[value] for value in reference.user_inputs])
            except RunError:
                continue
            self._compare(f"{symbol}={size}", other, expected)
            return
        self._result.notes.append(f"found no second value of the dynamic size {symbol} that the original accepts")

    def _compare(self, case: str, given: Inputs, expected: Outcome) -> None:
        rows = self._result.comparisons
        names = list(self._candidate.dtypes)
        by_name = {value.name: given[value] for value in self._reference.user_inputs if value.name not in self._bound}
        if len(names) != len(by_name):
            rows.append(Comparison(case, "the program", False, problem=f"takes {names}, not {list(by_name)}"))
            return
        theirs = (
            {name: name for name in names} if by_name.keys() == set(names) else dict(zip(by_name, names, strict=True))
        )
        ours = {their: our for our, their in theirs.items()}
        try:
            actual = self._candidate.run([by_name[ours[name]] for name in names])
        except RunError as error:
            cause = "; ".join([error.message, *(problem.reason for problem in error.problems)])
            rows.append(Comparison(case, "the program", False, problem=f"fails ({cause})"))
            return
        if len(actual.outputs) != len(expected.outputs):
            problem = f"has {len(actual.outputs)} outputs, not {len(expected.outputs)}"
            rows.append(Comparison(case, "the program", False, problem=problem))
            return
        pairs = {f"output {at}": pair for at, pair in enumerate(zip(expected.outputs, actual.outputs, strict=True))}
        mutated = {ours.get(name, name): item for name, item in actual.mutated.items()}
        for name in {**expected.mutated, **mutated}:
            if (before := by_name.get(name, self._initial(name))) is not None:
                pairs[f"mutated {name}"] = expected.mutated.get(name, before), mutated.get(name, before)
        rows += (closeness.compare(case, name, *pair, self._tolerance) for name, pair in pairs.items())

    def _initial(self, target: str) -> Any:
        program = self._reference
        value = next((value for value in program.weight_inputs if program.inputs[value].target == target), None)
        return value and tensors.to_tensor(program.data_of(value))
