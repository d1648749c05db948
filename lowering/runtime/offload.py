"""Run the stages that `offload` wrote, with the weights of one in memory while those of the next are read."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from lowering.archive.blobs import Blob
from lowering.bridge import calls, tensors
from lowering.bridge.interpreter import Interpreter, RunResult, Values, check_inputs
from lowering.ir.graph import Value
from lowering.ir.program import USER_OUTPUT, Program
from lowering.runtime.devices import copy_back, move_to, usable
from lowering.runtime.feeding import Feeder, Link
from lowering.runtime.schedule import Schedule

# An open stage holds a file descriptor. Those after these are opened anew on each call.
_KEPT_OPEN = 192


def load(
    folder: Path, manifest: Mapping[str, Any], *, device: Any = "cpu", prefetch: bool = True, pinned_bytes: int = 2**33
) -> Staged:
    staged = Staged(Schedule(folder, manifest), device := usable(device), prefetch)
    if prefetch and device.type in ("cuda", "xpu"):
        staged._feed_through(Link(device), pinned_bytes)
    return staged


def interpret(
    folder: Path, manifest: Mapping[str, Any], inputs: Sequence[Any], earlier: Sequence[Sequence[Any]] = ()
) -> RunResult:
    staged = load(folder, manifest)
    for items in earlier:
        staged._run(items)
    return staged._run(inputs)


def _scale_in_place(program: Program) -> Program:
    """`cast` widens a weight and then scales it. Done in place, that takes one wide copy and not two."""
    for node in program.graph.walk():
        if node.op == "aten.mul.Tensor" and type(wide := node.args[0]) is Value and wide.producer is not None:
            is_private = wide.producer.op == "aten._to_copy.default" and len(wide.uses) == 1
            if is_private and wide.type == node.result.type:
                node.op = "aten.mul_.Tensor"
    return program


class Staged:
    """Takes the original program's arguments and returns its results. Buffers that it writes last between calls."""

    def __init__(self, schedule: Schedule, device: torch.device, prefetch: bool) -> None:
        self._schedule, self._device, self._prefetch = schedule, device, prefetch
        self._interpreter = Interpreter(device=device)
        self._state: dict[str, torch.Tensor] = {}
        self._open: dict[int, Program] = {}
        self._feeder: Feeder | None = None
        for at in range(len(schedule.stages)):
            self._open_stage(at)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        schedule = self._schedule
        outcome = self._run(calls.flatten(schedule.in_tree, schedule.arguments, args, kwargs))
        return calls.unflatten(schedule.out_tree, iter(outcome.outputs), schedule.named_tuples)

    def _feed_through(self, link: Link, pinned_bytes: int) -> None:
        count = len(self._schedule.stages)
        self._feeder = Feeder(link, lambda at: self._list_passing(self._open_stage(at)), count, pinned_bytes)

    def _list_passing(self, program: Program) -> list[Blob]:
        """The blobs that are on the device only while their stage runs."""
        blobs = {value: program.data_of(value)[1] for value in program.weight_inputs}
        lasting = {blob for value, blob in blobs.items() if value.name in self._schedule.state}
        return [blob for blob in dict.fromkeys(blobs.values()) if blob.size and blob not in lasting]

    def _open_stage(self, at: int) -> Program:
        program = self._open.get(at) or _scale_in_place(self._schedule.open(at))
        if at < _KEPT_OPEN:
            self._open[at] = program
        return program

    @torch.no_grad()
    def _run(self, inputs: Sequence[Any]) -> RunResult:
        schedule, first = self._schedule, self._open_stage(0)
        check_inputs(first, inputs)
        given = dict(zip(schedule.inputs, inputs, strict=True))
        live = {name: move_to(self._device, item) for name, item in given.items()}
        for stage, spent, (program, values) in zip(schedule.stages, schedule.spent, self._read_stages(), strict=True):
            for value in program.user_inputs:
                values[value] = live.pop(value.name) if value.name in spent else live[value.name]
            results = list(zip(self._interpreter.run_graph(program.graph, values), program.outputs, strict=True))
            state = {schedule.state[name]: self._state[name] for name in stage.state if name in schedule.state}
            for item, spec in results:
                if spec.target:
                    state[spec.target].copy_(item)
            outputs = [item for item, spec in results if spec.kind == USER_OUTPUT]
            live.update(zip(stage.outputs, map(self._feeder.rescue, outputs) if self._feeder else outputs, strict=True))
            values.clear()
        self._write_back(live)
        for name in schedule.mutated_inputs:
            copy_back(given[name], live[name])
        mutated = {target: self._state[name] for name, target in schedule.state.items()}
        mutated |= {name: given[name] for name in schedule.mutated_inputs}
        return RunResult([live[name] for name in schedule.outputs], mutated)

    def _write_back(self, live: Mapping[str, Any]) -> None:
        """A functional program returns the new contents of what it mutates. One may be a view of another's old."""
        writes = [(live[to], live[source]) for to, source in self._schedule.writes]
        targets = {to.untyped_storage().data_ptr() for to, _ in writes}
        writes = [(to, new.clone() if new.untyped_storage().data_ptr() in targets else new) for to, new in writes]
        for to, new in writes:
            to.copy_(new)

    def _read_stages(self) -> Iterator[tuple[Program, Values]]:
        """Each stage with its weights. The one after it is read while the caller works."""
        count = len(self._schedule.stages)
        if self._feeder or not self._prefetch:
            yield from map(self._read, range(count))
            return
        with ThreadPoolExecutor(1, "offload") as reader:
            coming = reader.submit(self._read, 0)
            for at in range(1, count):
                ready, coming = coming.result(), reader.submit(self._read, at)
                yield ready
            yield coming.result()

    def _read(self, at: int) -> tuple[Program, Values]:
        program = self._open_stage(at)
        values, memory = Values(program), dict[Blob, torch.Tensor]()
        if self._feeder:
            memory.update(zip(self._list_passing(program), self._feeder.take(at), strict=True))
        for value in program.weight_inputs:
            if value.name in self._state:
                values[value] = self._state[value.name]
                continue
            tensor_type, blob = program.data_of(value)
            if blob not in memory:
                memory[blob] = self._bytes_of(blob)
            flat = memory[blob][: tensor_type.extent].view(tensors.to_torch(tensor_type.dtype))
            layout: Any = (tensor_type.sizes, tensor_type.strides, tensor_type.offset if tensor_type.numel else 0)
            values[value] = flat.as_strided(*layout)
            if value.name in self._schedule.state:
                self._state[value.name] = values[value]
        return program, values

    def _bytes_of(self, blob: Blob) -> torch.Tensor:
        """On the CPU a large weight is mapped, not copied, and the system is asked to start reading it."""
        if not blob.size:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        memory = blob.map()
        if isinstance(memory, memoryview) and isinstance(memory.obj, mmap.mmap):
            memory.obj.madvise(mmap.MADV_WILLNEED)
        return torch.frombuffer(memory, dtype=torch.uint8).to(self._device)
