"""A candidate that is a back end's own file, loaded in that back end's runtime."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from lowering.analysis.obstacles import find_written, find_written_weights
from lowering.bridge import tensors
from lowering.bridge.interpreter import RunError, RunResult
from lowering.errors import CannotLower
from lowering.ir import samples
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import ScalarType
from lowering.rewrite.state import make_explicit
from lowering.support.sections import plural
from lowering.targets.backends import handover
from lowering.targets.backends.failures import Refused
from lowering.targets.backends.messages import Interface, Port
from lowering.targets.backends.session import Session
from lowering.targets.backends.shortfalls import has_upper_bound, match_ports
from lowering.tools.verification.candidate import Candidate
from lowering.tools.verification.inputs import Case, convert_complex, of_leaf
from lowering.tools.verification.runner import Runner
from lowering.tools.verification.shapes import Sizes, size_at

_NUMBERS = {"int": int, "float": float, "bool": bool}


class Converted(Candidate):
    """`source` is the program that a run has just converted. A file on disk shows only its ports."""

    def __init__(self, reference: Program, source: Program | None, session: Session, interface: Interface) -> None:
        super().__init__(reference, source or _guess_source(reference, interface))
        self.is_opaque = self.is_converted = True
        self._session, self._interface, self._is_fresh = session, interface, source is not None
        self._fed = self._match_inputs()  # for each port
        self._limits: list[tuple[Sym, int, int]] = []
        if self._fed is not None:
            is_bound = source is None and self._bind_missing_inputs(self._fed)
            self._limits = list(self._find_limits(reference, self._fed, excuses_fixed=is_bound))
        self.limits_sizes = bool(self._limits)

    def _match_inputs(self) -> list[Value] | None:
        """A converter's own file may keep the inputs that export fixed."""
        for values in (handover.passed_inputs(self.program), self.program.user_inputs):
            if (positions := match_ports([value.name for value in values], self._interface.inputs)) is not None:
                return [values[position] for position in positions]
        return None

    def _bind_missing_inputs(self, fed: list[Value]) -> bool:
        """The file has no record of the values that a pass bound, so they are taken to be the samples."""
        missing = [value for value in handover.passed_inputs(self.program) if value not in fed and value.uses]
        if missing:
            stored = samples.read(self.program)
            self.bound = {value: of_leaf(stored[value]) for value in missing if value in stored}
            names = ", ".join(value.name for value in missing)
            self.notes.append(f"the file does not take {names}, so the original was given its samples there")
        return bool(missing)

    def _find_limits(self, reference: Program, fed: list[Value], excuses_fixed: bool) -> Iterator[tuple[Sym, int, int]]:
        """The dynamic sizes that the format could not keep, each with the range that the file takes."""
        excuses_fixed |= self._is_fresh or self._session.backend.may_fix_sizes
        for value, port in zip(fed, self._interface.inputs, strict=True):
            original = self.sources.get(value.name)
            for axis, size in enumerate(original.tensor.shape if original and original.is_tensor else ()):
                if not isinstance(size, Sym) or axis >= len(port.shape):
                    continue
                if (fixed := port.shape[axis]) is not None and excuses_fixed:
                    self.notes.append(f"dimension {axis} of {value.name} is fixed at {fixed} in the file")
                    yield size, fixed, fixed
                elif port.most and (most := port.most[axis]) is not None and not has_upper_bound(reference, size):
                    self.notes.append(f"dimension {axis} of {value.name} is at most {most} in the file")
                    yield size, 0, most

    def has_room_for(self, sizes: Sizes) -> bool:
        return all(least <= size_at(size, sizes, least) <= most for size, least, most in self._limits)

    def programs(self) -> Iterator[Program]:
        return iter([])

    def run(self, case: Case, runner: Runner) -> RunResult:
        try:
            return super().run(case, runner)
        except Refused as error:
            if self._is_fresh:
                error.message += f" (on {case.label})"
                raise
            raise RunError(error.line) from error

    def _call(self, items: list[Any], earlier: list[list[Any]], runner: Runner) -> RunResult:
        ports = self._interface.inputs
        if self._fed is None:
            theirs = ", ".join(port.name for port in ports if port.name) or plural(len(ports), "input")
            raise RunError(f"it takes ({theirs}), not ({', '.join(value.name for value in self.program.user_inputs)})")
        calls = []
        for arguments in (*earlier, items):
            given = dict(zip(self.program.user_inputs, arguments, strict=True))
            calls.append([_fit_input(value, given[value], port) for value, port in zip(self._fed, ports, strict=True)])
        return self._read_results(self._session.call(calls))

    def _read_results(self, results: list[Any]) -> RunResult:
        """ExecuTorch returns the inputs that it wrote to first. A converter's own file may return constants."""
        program, ports, mutated = self.program, self._interface.outputs, {}
        if self._session.backend.keeps_state:
            state = find_written(program)
            written = [value.name for value in program.user_inputs if value.name in state]
            mutated = dict(zip(written, results, strict=False))
            results, ports = results[len(written) :], ports[len(written) :]
        outputs, returned = list(program.user_outputs), handover.returned_outputs(program)
        places = list(returned.values())
        if len(results) == len(places):
            places = [places[position] for position in match_ports(list(returned), ports) or range(len(places))]
        elif len(results) == len(outputs):
            places = list(range(len(outputs)))
        else:
            raise RunError(f"it has {plural(len(results), 'output')}, not {len(places)}")
        for place, result in zip(places, results, strict=True):
            outputs[place] = _fit_output(outputs[place], result)
        return RunResult(outputs, mutated)


def _guess_source(reference: Program, interface: Interface) -> Program:
    """A file that takes more than the original may take its state."""
    if len(interface.inputs) <= len(handover.passed_inputs(reference)) or not find_written_weights(reference):
        return reference
    make_explicit(source := replace(reference, others=[]).copy())
    return source


def _fit_input(value: Value, item: Any, port: Port) -> Any:
    if port.dtype is None or not isinstance(item, torch.Tensor | int | float):
        return item
    dtype = tensors.to_torch(port.dtype)
    tensor = convert_complex(torch.as_tensor(item), to_complex=dtype.is_complex)
    fitted = tensor.to(dtype, copy=True)
    if not tensor.is_floating_point() and not torch.equal(fitted.to(tensor.dtype), tensor):
        hint = "give inputs that fit with --inputs FILE.safetensors"
        raise CannotLower(f"cannot verify: the file takes {value.name} as {port.dtype}, and it does not fit", hint=hint)
    return fitted


def _fit_output(output: Any, result: Any) -> Any:
    """Undo what formats do to a result that is right: a number becomes a tensor, a scalar a vector, int64 int32."""
    if not isinstance(result, torch.Tensor):
        return result
    if type(output) is not Value:
        return result.item() if result.numel() == 1 else result
    if isinstance(output.type, ScalarType):
        return _NUMBERS[output.type.kind](result.item()) if result.numel() == 1 else result
    if output.tensor.rank == 0 and result.shape == (1,):
        result = result[0]
    is_narrowed = result.dtype == torch.int32 and tensors.to_torch(output.tensor.dtype) == torch.int64
    return result.long() if is_narrowed else result
