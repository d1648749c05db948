"""Single calls, with their real operands, taken out of the exports of PyTorch's OpInfos."""

from __future__ import annotations

import pkgutil
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowering.analysis.dependence import Dependence
from lowering.bridge.exported import from_exported
from lowering.ir.graph import Node, target_of, values_in
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.targets.forms import Form, facts_of
from surveys.batches import Case

_NUMBER = re.compile(r"=-?\d+$")
_OPINFO_SAMPLES = 5  # of each entry


class Call(NamedTuple):
    source: str
    op: str
    facts: Form  # less the values of numbers, which seldom matter
    arguments: Any  # (args, kwargs)
    is_computed: list[bool]  # for each tensor among them; the others are weights
    is_defined: bool  # whether the result's values are

    def __str__(self) -> str:
        return f"{self.op} in {self.source}"

    def case(self) -> Case:
        module = _OneCall(self)
        return Case.of(str(self), module, module.inputs, tolerance=2e-3 if self.is_defined else None)


class _OneCall(torch.nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.op = pkgutil.resolve_name("torch:" + target_of(call.op).removeprefix("torch."))
        leaves, self.spec = pytree.tree_flatten(call.arguments)
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.literals = [None if at in places else leaf for at, leaf in enumerate(leaves)]
        self.computed = [at for at, is_computed in zip(places, call.is_computed, strict=True) if is_computed]
        self.stored = [at for at in places if at not in self.computed]
        self.__dict__["inputs"] = [leaves[at] for at in self.computed]
        for at in self.stored:
            if leaves[at].is_floating_point():
                self.register_parameter(f"weight{at}", torch.nn.Parameter(leaves[at].clone(), requires_grad=False))
            else:
                self.register_buffer(f"weight{at}", leaves[at].clone())

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.computed, tensors, strict=True)) | {
            at: getattr(self, f"weight{at}") for at in self.stored
        }
        args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.literals)], self.spec)
        return self.op(*args, **kwargs)


def _can_stand_alone(node: Node) -> bool:
    values = (*node.operands, *node.results)
    is_plain = all(value.is_tensor and not value.is_complex for value in values) and bool(node.results)
    return is_plain and node.op.startswith(("aten.", "prims.")) and not effects.written_by(node)


class _Collector(torch.fx.Interpreter):
    def __init__(self, source: str, exported: ExportedProgram, program: Program) -> None:
        super().__init__(exported.graph_module)
        self.calls: dict[tuple[str, Form], Call] = {}
        self._source, self._is_computed = source, Dependence(program).is_computed
        self._nodes = {node.name: node for node in program.graph if _can_stand_alone(node)}

    def run_node(self, step: torch.fx.Node) -> Any:
        if step.op == "call_function" and (node := self._nodes.get(step.name)):
            facts = frozenset(fact for fact in facts_of(node, self._is_computed) if not _NUMBER.search(fact))
            if (node.op, facts) not in self.calls:
                self.calls[node.op, facts] = self._record(step, node, facts)
        return super().run_node(step)

    def _record(self, step: torch.fx.Node, node: Node, facts: Form) -> Call:
        by_name = {value.name: self._is_computed(value) for value in values_in(node.all_arguments())}
        operands = [leaf for leaf in pytree.tree_leaves((step.args, step.kwargs)) if isinstance(leaf, torch.fx.Node)]
        args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), lambda operand: _dense(self.env[operand]))
        is_defined = not effects.is_random(node) and node.packet not in families.UNINITIALIZED
        is_computed = [by_name.get(operand.name, True) for operand in operands]
        return Call(f"{self._source}/{node.name}", node.op, facts, (args, dict(kwargs)), is_computed, is_defined)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@torch.no_grad()
def calls_in(source: str, exported: ExportedProgram, program: Program) -> list[Call]:
    """One for each op and set of facts. `program` is our reading of `exported`."""
    collector = _Collector(source, exported, program)
    collector.run(*exported._graph_module_flat_inputs(*exported.example_inputs), enable_io_processing=False)
    return list(collector.calls.values())


class _Samples(torch.nn.Module):
    """An OpInfo's op on some of its samples, whose tensors are the inputs."""

    def __init__(self, info: Any, samples: list[Any]) -> None:
        super().__init__()
        self.op = info.get_op()
        leaves, self.spec = pytree.tree_flatten([(sample.input, sample.args, sample.kwargs) for sample in samples])
        self.places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.__dict__["leaves"] = leaves

    def export(self) -> ExportedProgram:
        return torch.export.export(self, tuple(_dense(self.leaves[at]) for at in self.places))

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.places, tensors, strict=True))
        samples = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(self.leaves)], self.spec)
        return pytree.tree_leaves([self.op(first, *args, **kwargs) for first, args, kwargs in samples])


def calls_of_opinfos() -> Iterator[Call]:
    """From a seeded draw of each float32 entry's samples. An entry that cannot be exported gives none."""
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if torch.float32 not in info.supported_dtypes("cpu") or info.name.startswith(("fft.", "sparse.", "jiterator")):
            continue
        torch.manual_seed(0)
        samples = list(info.sample_inputs("cpu", torch.float32))
        drawn = random.Random(0).sample(samples, min(_OPINFO_SAMPLES, len(samples)))
        plain = [sample for sample in samples if torch.is_tensor(sample.input) and sample.input.numel() > 1][:1]
        for attempt in (plain + drawn, plain):
            with suppress(Exception):
                exported = _Samples(info, attempt).export()
                yield from calls_in(f"OpInfo {info.full_name}", exported, from_exported(exported))
                break
