"""The program under test, which may have another signature than the original, or be a folder of programs."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lowering import bundle
from lowering.bridge import tensors
from lowering.bridge.interpreter import Outcome, RunError
from lowering.ir import storage
from lowering.ir.bound import bound_inputs
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.types import DType
from lowering.verification.inputs import of_leaf
from lowering.verification.runner import Runner, seeded
from lowering.verification.shapes import Inputs, misfit


class Candidate:
    """`program` is, for a folder, the first part, which carries the history and the bound inputs of the whole."""

    def __init__(self, reference: Program, source: Program | Path) -> None:
        self.folder = source if isinstance(source, Path) else None
        if isinstance(source, Program):
            self.program = source
            self._dtypes = {it.name: it.tensor.dtype if it.is_tensor else None for it in source.user_inputs}
        else:
            self._manifest = bundle.read_manifest(source)
            self.program = storage.load(source / self._manifest["files"][0])
            self._dtypes = {it["name"]: DType.__members__.get(it["dtype"]) for it in self._manifest["inputs"]}
        ours, theirs = bound_inputs(reference), bound_inputs(self.program)
        # The inputs that one of the two takes, and a pass has fixed in the other.
        self.bound = {it: of_leaf(theirs[it.name]) for it in reference.user_inputs if it.name in theirs}
        self._restored = {name: of_leaf(ours[name]) for name in self._dtypes if name in ours}
        self._ours = [value for value in reference.user_inputs if value not in self.bound]
        self._theirs = [name for name in self._dtypes if name not in self._restored]
        self.sources = self._sources(reference)  # the original's input, by the name of the candidate's

    def _sources(self, reference: Program) -> dict[str, Value]:
        """As a caller would pass them: positional arguments by position, and all else by name where names agree."""
        sources = dict(zip(self._theirs, self._ours, strict=False))
        if self.folder is None:
            keys = _keys(reference), _keys(self.program)
            by_key = {keys[0][value.name]: value for value in self._ours}
            if by_key.keys() == {keys[1][name] for name in self._theirs}:
                return {name: by_key[keys[1][name]] for name in self._theirs}
            if reference.in_tree.children[0].size == self.program.in_tree.children[0].size:
                return sources
        by_name = {value.name: value for value in self._ours}
        return {name: by_name[name] for name in self._theirs} if by_name.keys() == set(self._theirs) else sources

    def run(self, inputs: Inputs, runner: Runner) -> Outcome:
        """Run on the original's inputs. Raises `RunError` if it does not take them."""
        if len(self._ours) != len(self._theirs):
            ours = ", ".join(value.name for value in self._ours)
            raise RunError(f"it takes the inputs ({', '.join(self._theirs)}), not ({ours})")
        by_name = self._restored | {name: inputs[value] for name, value in self.sources.items()}
        items = [_converted(by_name[name], dtype) for name, dtype in self._dtypes.items()]
        if self.folder is not None:
            interpret = import_module(f"lowering.runtime.{self._manifest['kind']}").interpret
            with seeded():
                copies = [it.clone() if isinstance(it, torch.Tensor) else it for it in items]
                outcome: Outcome = interpret(self.folder, self._manifest, copies)
            return outcome
        if why := misfit(self.program, dict(zip(self.program.user_inputs, items, strict=True))):
            raise RunError(why)
        return runner.run(self.program, items)


def _keys(program: Program) -> dict[str, tuple[Any, ...]]:
    """Where in a call each input is: (0, position, ...) or (1, keyword, ...)."""
    return dict(zip((value.name for value in program.user_inputs), program.in_tree.paths(), strict=True))


def _converted(item: Any, dtype: DType | None) -> Any:
    """Follow what the `complex` pass does to an input, in either direction."""
    if not isinstance(item, torch.Tensor) or dtype is None:
        return item
    wanted = tensors.to_torch(dtype)
    if item.is_complex() and wanted.is_floating_point:
        item = torch.view_as_real(item.resolve_conj())
    elif wanted.is_complex and item.dtype in (torch.float32, torch.float64) and item.shape[-1:] == (2,):
        item = torch.view_as_complex(item.clone(memory_format=torch.contiguous_format))
    precisions = ({torch.float32, torch.float64}, {torch.complex64, torch.complex128})
    return item.to(wanted) if {item.dtype, wanted} in precisions else item
