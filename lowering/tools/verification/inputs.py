"""The sets of inputs to try: those given, the samples of the export, and seeded ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from lowering.bridge import tensors
from lowering.errors import BadInput
from lowering.ir import samples
from lowering.ir.graph import Value
from lowering.ir.naming import input_by_name
from lowering.ir.program import Data, Program
from lowering.ir.types import LiteralType
from lowering.tools.verification import seeds
from lowering.tools.verification.jitter import has_fine_rounding
from lowering.tools.verification.memory import check_fits
from lowering.tools.verification.shapes import Inputs, Sizes, laid_out, misfit, resized, sizes_of

SAMPLES, SEEDED, GIVEN = "the sample inputs", "seeded inputs", "the given inputs"
SECOND_CALL, THIRD_CALL = "a second call", "a third call"
_VARIANTS = {"negated": -1, "scaled down": 1 / 64, "scaled up": 64}


class Case(NamedTuple):
    label: str
    inputs: Inputs
    earlier: tuple[Inputs, ...] = ()  # of the calls that come first, and leave their state to this one


def of_leaf(leaf: samples.Leaf) -> Any:
    if not isinstance(leaf, Data):
        return leaf
    check_fits(leaf.type.nbytes, "a sample input")
    return tensors.to_tensor(leaf)


def _convert_given(value: Value, item: Any) -> Any:
    """A file holds a number as a tensor, and may hold a complex tensor as pairs."""
    if not isinstance(item, torch.Tensor):
        return item
    item = item.detach().cpu()
    if not value.is_tensor:
        return item.item() if item.numel() == 1 else item
    return convert_complex(item, to_complex=value.is_complex)


def convert_complex(item: torch.Tensor, *, to_complex: bool) -> torch.Tensor:
    """Turn real pairs into complex numbers, or back. A tensor that is neither is returned as it is."""
    if to_complex and item.dtype in (torch.float32, torch.float64) and item.shape[-1:] == (2,):
        return torch.view_as_complex(item.clone(memory_format=torch.contiguous_format))
    return torch.view_as_real(item.resolve_conj()) if item.is_complex() and not to_complex else item


class Supply:
    """`given` inputs are the user's, and `bound` ones those that a pass fixed. Neither is ever changed."""

    def __init__(self, program: Program, given: Inputs, bound: Inputs, notes: list[str], sizes: Sizes | None = None):
        self._sizes = sizes or {}  # that a pass fixed
        self._program, self._has_given, self._notes = program, bool(given), notes
        literals = {value: value.type.value for value in program.user_inputs if isinstance(value.type, LiteralType)}
        self._fixed = literals | bound | given
        self._free = [value for value in program.user_inputs if value.is_tensor and value not in self._fixed]
        self.is_dull = False  # whether the first case has a tensor of one value, on which many faults do not show

    def first(self) -> Case:
        program, stored, sizes = self._program, self._read_samples(), self._sizes | sizes_of(self._fixed)
        missing = [value for value in program.user_inputs if value not in self._fixed]
        sampled = {value: resized(value, of_leaf(stored[value]), sizes) for value in missing if value in stored}
        made_up = [value.name for value in missing if value not in stored]
        if self._has_given and missing:
            source = "the samples" if not made_up else "seeded" if len(made_up) == len(missing) else "samples or seeded"
            self._notes.append(f"not given, and so {source}: {', '.join(value.name for value in missing)}")
        elif made_up and len(made_up) < len(missing):
            self._notes.append(f"seeded, since their samples cannot be opened: {', '.join(made_up)}")
        label = GIVEN if self._has_given else SEEDED if made_up and len(made_up) == len(missing) else SAMPLES
        case = Case(label, self._complete(self._fixed | sampled, seeds.WIDE))
        if why := misfit(program, case.inputs):
            if label != SAMPLES or misfit(program, (other := self._complete(self._fixed, seeds.WIDE))):
                raise BadInput(f"{program.label} does not accept {label}: {why}")
            self._notes.append(f"the sample inputs were not used, as they do not fit the program: {why}")
            return Case(SEEDED, other)
        self.is_dull = label == SAMPLES and any(_is_dull(value, item) for value, item in sampled.items())
        return case

    def dull_inputs(self, case: Case) -> list[str]:
        return [value.name for value, item in case.inputs.items() if value not in self._fixed and _is_dull(value, item)]

    def further(self, first: Case) -> Iterator[Case]:
        """Seeded inputs in one style after another, for when the first case will not do."""
        for style in seeds.STYLES[first.label == SEEDED :] if self._free and not self._has_given else ():
            inputs = self._complete(self._fixed, style)
            if not misfit(self._program, inputs):
                yield Case(SEEDED if style == seeds.WIDE else f"{SEEDED} {style + 1}", inputs)

    def variants(self, case: Case) -> Iterator[Case]:
        """Inputs on which a branch may go the other way."""
        free = [] if self._has_given else self._free
        for word, factor in _VARIANTS.items():
            changed = {value: _scale(case.inputs[value], factor) for value in free}
            if any(item is not case.inputs[value] for value, item in changed.items()):
                yield Case(f"{case.label} {word}", case.inputs | changed)
        yield from self.further(case)

    def second_calls(self, case: Case) -> Iterator[Case]:
        """Other numbers come first, since a result kept from the first call is right for the same ones."""
        for changed in ({value: _scale(case.inputs[value], 0.75) for value in self._free}, {}):
            yield Case(SECOND_CALL, case.inputs | changed, (case.inputs,))

    def _complete(self, inputs: Inputs, style: int) -> Inputs:
        generator, sizes = torch.Generator().manual_seed(style), self._sizes | sizes_of(inputs)
        return {
            value: laid_out(value, inputs[value] if value in inputs else seeds.make_up(value, sizes, style, generator))
            for value in self._program.user_inputs
        }

    def _read_samples(self) -> dict[Value, samples.Leaf]:
        program = self._program
        try:
            return samples.read(program)
        except BadInput as error:
            program.samples.check()  # damage is an error
            self._notes.append(f"the sample inputs cannot be opened: {error.message}")
            return {}


def _scale(item: torch.Tensor, factor: float) -> torch.Tensor:
    if item.dtype == torch.bool and factor < 0:
        return ~item
    return item * factor if has_fine_rounding(item) else item


def _is_dull(value: Value, item: Any) -> bool:
    """A mask of ones is what a mask usually is."""
    if not isinstance(item, torch.Tensor) or item.numel() < 2 or item.dtype == torch.bool or "mask" in value.name:
        return False
    return bool((item == item.flatten()[0]).all())


def split_given(given: Mapping[str, Any], program: Program) -> Inputs:
    names = input_by_name(program)
    return {names[name]: _convert_given(names[name], item) for name, item in given.items() if name in names}
