"""An offload manifest, checked in itself and against its stages. No torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lowering.errors import BadInput
from lowering.ir import storage
from lowering.ir.bundle import MANIFEST
from lowering.ir.codec import text
from lowering.ir.program import Program
from lowering.ir.trees import Tree


class StageFile(NamedTuple):
    path: Path
    inputs: list[str]
    outputs: list[str]
    state: list[str]  # that it stores. An earlier release lists it only among the outputs.


def _names(raw: Any) -> list[str]:
    return [text.checked(name, str) for name in text.checked(raw, list)]


def _table(raw: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: read(entry) for name, entry in text.checked(raw, dict).items()}


class Schedule:
    def __init__(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        self.label = str(folder / MANIFEST)
        with text.reading(self.label):
            call = manifest["call"]
            self.arguments = None if call["arguments"] is None else _names(call["arguments"])
            self.in_tree, self.out_tree = (Tree.loads(text.checked(call[side], str)) for side in ("inputs", "outputs"))
            self.named_tuples = _table(call["named_tuples"], _names)
            rows = text.checked(manifest["stages"], list)
            if [row["file"] for row in rows] != manifest["files"]:
                raise ValueError("its stages are not its files")
            self.stages: list[StageFile] = []
            for row in rows:
                names = map(_names, (row["inputs"], row["outputs"], row.get("state", [])))
                self.stages.append(StageFile(folder / row["file"], *names))
            self.state = _table(manifest["state"], lambda target: text.checked(target, str))
            self.inputs = [entry["name"] for entry in manifest["inputs"]]
            self.mutated_inputs, self.outputs = _names(manifest["mutated_inputs"]), _names(manifest["outputs"])
            self.writes = [_names([row["to"], row["from"]]) for row in text.checked(manifest["writes"], list)]
            self._check_call()
            self._check_flow()
        final = {*self.outputs, *self.mutated_inputs, *(name for write in self.writes for name in write)}
        last = {name: stage.path for stage in self.stages for name in (*stage.outputs, *stage.inputs)}
        # For each stage, the values that nothing needs once it has them.
        self.spent = [{name for name in stage.inputs if last[name] == stage.path} - final for stage in self.stages]

    def _check_call(self) -> None:
        sides = self.in_tree.children
        if not self.in_tree.is_call:
            raise ValueError("its call is not one of positional and keyword arguments")
        if self.arguments and len(self.arguments) != sum(len(side.children) for side in sides):
            raise ValueError("its argument names do not match its call")
        if (self.in_tree.size, self.out_tree.size) != (len(self.inputs), len(self.outputs)):
            raise ValueError("its call does not match its inputs and outputs")

    def _check_flow(self) -> None:
        known = set(self.inputs)
        if self.stages[0].inputs != self.inputs or not known.issuperset(self.mutated_inputs):
            raise ValueError("its inputs are not those of the first stage")
        for stage in self.stages:
            if missing := [name for name in stage.inputs if name not in known]:
                raise ValueError(f"{stage.path.name} takes {missing[0]}, which no earlier stage gives")
            known.update(stage.outputs)
        passed = self.state.keys() - {name for stage in self.stages for name in stage.state}
        wanted = [*self.outputs, *sorted(passed), *(name for write in self.writes for name in write)]
        if missing := [name for name in wanted if name not in known]:
            raise ValueError(f"no stage gives {missing[0]}")
        if stray := [to for to, _ in self.writes if to not in self.state and to not in self.mutated_inputs]:
            raise ValueError(f"it writes to {stray[0]}, which is neither state nor a mutated input")

    def open(self, at: int) -> Program:
        """A stage, once it is known to be the one that the manifest describes, with every weight at hand."""
        stage = self.stages[at]
        program = storage.load(stage.path)
        outputs = program.user_outputs
        fits = [value.name for value in program.user_inputs] == stage.inputs and len(outputs) == len(stage.outputs)
        stored = {value.name: program.inputs[value].target for value in program.weight_inputs}
        owned = [name for name in (*stage.state, *stage.outputs) if name in self.state and name not in stage.inputs]
        written = {spec.target for spec in program.outputs if spec.target}
        fits = fits and written <= {self.state[name] for name in owned}
        if not fits or any(stored.get(name) != self.state[name] for name in owned):
            raise BadInput(f"{stage.path} is not the stage that {self.label} describes")
        for value in program.weight_inputs:
            program.data_of(value)
        return program
