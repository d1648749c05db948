"""The program under test, which may have another signature than the original, or be a folder of programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from lowering.analysis.obstacles import find_written_weights
from lowering.bridge import tensors
from lowering.bridge.interpreter import RunError, RunResult
from lowering.errors import CannotLower
from lowering.ir import bundle, history, samples, storage, threaded
from lowering.ir.bound import bound_inputs
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import DType, ScalarType, sizes_in
from lowering.passes.base import Trait
from lowering.passes.discovery import find_built_in
from lowering.tools.verification.closeness import is_close
from lowering.tools.verification.inputs import Case, convert_complex, of_leaf
from lowering.tools.verification.runner import Runner, copies_of, seeded
from lowering.tools.verification.shapes import Inputs, Sizes, misfit


class Candidate:
    """`program` is, for a folder, the first part, which carries the history and the bound inputs of the whole."""

    def __init__(self, reference: Program, source: Program | Path) -> None:
        self.folder = source if isinstance(source, Path) else None
        self.is_opaque = self.folder is not None  # whether the values inside it cannot be seen
        self.is_converted = False  # whether it is a back end's file, whose buffers show only in later outputs
        self.limits_sizes = False  # whether `has_room_for` can be false
        self.notes: list[str] = []
        if isinstance(source, Program):
            self.program = source
            self._dtypes = {arg.name: arg.tensor.dtype if arg.is_tensor else None for arg in source.user_inputs}
        else:
            self._manifest = bundle.read_manifest(source)
            self.program = storage.load(source / self._manifest["files"][0])
            self._dtypes = {spec["name"]: DType.__members__.get(spec["dtype"]) for spec in self._manifest["inputs"]}
        ours, theirs = bound_inputs(reference), bound_inputs(self.program)
        # The inputs that one of the two takes, and a pass has fixed in the other.
        self.bound = {value: of_leaf(theirs[value.name]) for value in reference.user_inputs if value.name in theirs}
        self._restored = {name: of_leaf(ours[name]) for name in self._dtypes if name in ours}
        # The state that only the candidate's caller threads: the name of its input, by its name in the original.
        state = self._manifest.get("threaded_state", []) if self.folder else threaded.names_of(self.program)
        state = state[len(threaded.names_of(reference)) :]
        self.state = dict(zip(state, list(self._dtypes)[len(self._dtypes) - len(state) :], strict=False))
        self._ours = [value for value in reference.user_inputs if value not in self.bound]
        self._theirs = [name for name in self._dtypes if name not in (*self._restored, *self.state.values())]
        self._first_state = self._read_first_state(reference)
        self.sources = self._find_sources(reference)  # the original's input, by the name of the candidate's
        self.sizes = self._find_fixed_sizes() if fixes_sizes(self.program) else {}

    def _read_first_state(self, reference: Program) -> dict[str, Any]:
        """The candidate's samples; if it has none, what the original stores."""
        stored = {value.name: leaf for value, leaf in samples.read(self.program).items()} if self.state else {}
        first = {}
        for target, name in self.state.items():
            data = stored.get(name) or (reference.weights[target].data if target in reference.weights else None)
            if data is None:
                raise CannotLower(f"cannot verify: neither program holds the first contents of the state {target}")
            first[name] = _convert(of_leaf(data), self._dtypes[name])
        return first

    def _find_fixed_sizes(self) -> Sizes:
        """The original's dynamic sizes that are static here."""
        pairs = [
            (ScalarType("int", old), [int(new)])
            for value in self.program.user_inputs
            if value.name in self.sources
            for old, new in zip(sizes_in(self.sources[value.name].type), sizes_in(value.type), strict=False)
            if isinstance(old, Sym) and not isinstance(new, Sym)
        ]
        sizes = bind_sizes(pairs)
        if sizes:
            self.notes.append(f"it takes only {', '.join(f'{name}={size}' for name, size in sizes.items())}")
        return sizes

    def _find_sources(self, reference: Program) -> dict[str, Value]:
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

    def programs(self) -> Iterator[Program]:
        """What one call runs: every stage of a folder, or one of its ranks."""
        return parts_of(self.folder) if self.folder and self._manifest["kind"] == "offload" else iter([self.program])

    def has_room_for(self, sizes: Sizes) -> bool:
        """Whether these sizes of the original's may be tried."""
        return True

    def translate(self, inputs: Inputs) -> dict[str, Any]:
        """Some of the original's inputs, by the candidate's names and in its dtypes."""
        names = (name for name, value in self.sources.items() if value in inputs)
        return {name: _convert(inputs[self.sources[name]], self._dtypes[name]) for name in names}

    def _arguments(self, inputs: Inputs, state: Mapping[str, Any]) -> list[Any]:
        restored = {name: _convert(item, self._dtypes[name]) for name, item in self._restored.items()}
        by_name = {**restored, **state, **self.translate(inputs)}
        return [by_name[name] for name in self._dtypes]

    def run(self, case: Case, runner: Runner) -> RunResult:
        """Run on the original's inputs. Raises `RunError` if it does not take them."""
        if len(self._ours) != len(self._theirs):
            ours = ", ".join(value.name for value in self._ours)
            raise RunError(f"it takes the inputs ({', '.join(self._theirs)}), not ({ours})")
        if not self.state:
            return self._call(self._arguments(case.inputs, {}), [self._arguments(x, {}) for x in case.earlier], runner)
        state, earlier, count = self._first_state, list[list[Any]](), len(self.state)
        has_other_state = self.folder is not None or bool(find_written_weights(self.program))
        for inputs in case.earlier:
            items = self._arguments(inputs, state)
            with runner.unobserved():
                outputs = self._call(items, earlier, runner).outputs
            state = dict(zip(self.state.values(), outputs[-count:], strict=True))
            earlier += [items] if has_other_state else []
        outputs, mutated = self._call(self._arguments(case.inputs, state), earlier, runner)
        return RunResult(outputs[:-count], mutated | dict(zip(self.state, outputs[-count:], strict=True)))

    def _call(self, items: list[Any], earlier: list[list[Any]], runner: Runner) -> RunResult:
        """Call it on its own inputs, after calls on the `earlier` ones."""
        earlier = list(map(copies_of, earlier))
        if self.folder is not None:
            from lowering.runtime import offload, partition  # torch.distributed is slow to import

            with seeded(runner.seed):
                if self._manifest["kind"] == "offload":
                    return offload.interpret(self.folder, self._manifest, copies_of(items), earlier)
                return partition.interpret(self.folder, self._manifest, items, earlier, agree=is_close)
        if why := misfit(self.program, dict(zip(self.program.user_inputs, items, strict=True))):
            raise RunError(why)
        return runner.run(self.program, items, earlier)


def fixes_sizes(program: Program) -> bool:
    """Whether its history shows that sizes were fixed on purpose."""
    names = {spelling.partition(":")[0] for entry in history.entries(program) for spelling in history.passes_of(entry)}
    return any(Trait.FIXES_SIZES in found.traits for found in map(find_built_in, names) if found)


def parts_of(source: Program | Path) -> Iterator[Program]:
    """The programs of a folder, or the one program."""
    if isinstance(source, Program):
        return iter([source])
    return (storage.load(source / name) for name in bundle.read_manifest(source)["files"])


def _keys(program: Program) -> dict[str, tuple[Any, ...]]:
    """Where in a call each input is: (0, position, ...) or (1, keyword, ...)."""
    return dict(zip((value.name for value in program.user_inputs), program.in_tree.paths(), strict=True))


def _convert(item: Any, dtype: DType | None) -> Any:
    """Follow what the `complex` pass does to an input, in either direction."""
    if not isinstance(item, torch.Tensor) or dtype is None:
        return item
    wanted = tensors.to_torch(dtype)
    if wanted.is_floating_point or wanted.is_complex:
        item = convert_complex(item, to_complex=wanted.is_complex)
    precisions = ({torch.float32, torch.float64}, {torch.complex64, torch.complex128})
    return item.to(wanted) if {item.dtype, wanted} in precisions else item
