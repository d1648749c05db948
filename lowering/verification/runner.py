"""The interpreter as verification needs it: seeded, bounded in turns, time and memory, and able to round otherwise."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from lowering.bridge import higher_order, operators
from lowering.bridge.interpreter import Interpreter, Observer, Outcome, RunError, Values
from lowering.errors import CannotLower, LoweringError, Problem
from lowering.ir import effects, targets
from lowering.ir.expressions import Sym
from lowering.ir.graph import Graph, Node, Value
from lowering.ir.program import InputKind, Program
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import ScalarType
from lowering.verification.memory import check_fits
from lowering.verification.shapes import size_at, sizes_of

TURNS = 20_000  # of all the while loops of one run, unless there is a deadline
_UNSET = ("aten.empty", "aten.new_empty")
_FILLER = 7  # for unwritten memory: the same in each run, and not the 0 that a faulty program may count on


class Endless(RunError):
    """A loop did not end."""


class Runner(Interpreter):
    """Runs one program once. With `jitter`, a seed, each computed number is off by about its last bit."""

    def __init__(self, deadline: float | None, *, observe: Observer | None = None, jitter: int | None = None) -> None:
        overrides: dict[str, Any] = {
            "higher_order.while_loop": self._loop,
            AUTOCAST: _autocast,
        }
        super().__init__(overrides, observe)
        self._deadline, self._turns = deadline, 0
        self._jitter = None if jitter is None else torch.Generator().manual_seed(jitter)
        self._sizes: dict[str, Any] = {}
        self.entered: set[Graph] = set()

    def run(self, program: Program, inputs: Sequence[Any]) -> Outcome:
        """The inputs are left as they were."""
        self._sizes = sizes_of(dict(zip(program.user_inputs, inputs, strict=True)))
        copies = [self._jittered(it.clone()) if isinstance(it, torch.Tensor) else it for it in inputs]
        if self._observe:
            for value, item in zip(program.user_inputs, copies, strict=True):
                self._observe(value, item)
        try:
            with seeded():
                return super().run(program, copies)
        except operators.Unavailable as error:
            problems = _unavailable(program) or error.problems
            raise CannotLower(f"{program.label} cannot be run here", problems=problems, hint=error.hint) from error

    def run_graph(self, graph: Graph, values: Values) -> list[Any]:
        self.entered.add(graph)
        return super().run_graph(graph, values)

    def step(self, node: Node, values: Values) -> None:
        self._check_time()
        is_fresh = not node.op.startswith("higher_order.") and not effects.aliased_by(node)
        for value in node.results if is_fresh else ():
            if value.is_tensor:
                check_fits(self._bytes(value), f"the value {value.name}")
        try:
            super().step(node, values)
        except LoweringError:
            raise
        except Exception as error:  # a custom op may raise anything
            problem = Problem(f"{type(error).__name__}: {error}", node.site)
            raise RunError(f"{node.site.op} failed", problems=[problem]) from error
        for value in node.results:
            kind = value.type
            if isinstance(kind, ScalarType) and isinstance(kind.value, Sym) and kind.value.name:
                self._sizes[kind.value.name] = values[value]
            elif node.op.startswith(_UNSET) and values[value].layout == torch.strided:
                values[value].fill_(_FILLER)
            elif self._jitter and is_fresh and not self._batching.levels:
                values[value] = self._jittered(values[value])

    def _bytes(self, value: Value) -> int:
        kind = value.tensor
        return prod([size_at(size, self._sizes, 1) for size in kind.shape]) * kind.dtype.itemsize

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise CannotLower("verification did not end in the time given", hint="give a longer --timeout")

    def _loop(self, condition: Any, body: Any, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
        def counted(*args: Any) -> Any:
            self._turns += 1
            self._check_time()
            if self._deadline is None and self._turns > TURNS:
                hint = "`lower-model verify --timeout SECONDS` lifts this limit"
                raise Endless(f"a while_loop has not ended after {TURNS:,} turns", hint=hint)
            return body(*args)

        return higher_order.while_loop(condition, counted, carried, extra)

    def _jittered(self, item: Any) -> Any:
        """Whole numbers stay as they are: they may be indices, counts or masks."""
        if not self._jitter or not isinstance(item, torch.Tensor) or item.layout != torch.strided:
            return item
        if not (item.is_floating_point() or item.is_complex()) or item.dtype.itemsize == 1:
            return item
        result = item.resolve_conj().clone()
        parts = torch.view_as_real(result) if item.is_complex() else result
        amplitude = torch.finfo(parts.dtype).eps * (4 if parts.dtype.itemsize > 2 else 0.5)
        noise = torch.empty(parts.shape, dtype=torch.float64).uniform_(-amplitude, amplitude, generator=self._jitter)
        parts.copy_(parts.double() * (1 + noise.masked_fill_(parts == parts.round(), 0)))
        return result


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Both programs draw the same random numbers, and the caller's stream goes on as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _autocast(device: str, dtype: Any, enabled: bool, cached: bool | None, body: Any, *args: Any) -> Any:
    """The CPU's autocast stands in for any device's, in both programs."""
    with torch.autocast("cpu", dtype if enabled else None, enabled, cached):
        return body(*args)


def _unavailable(program: Program) -> list[Problem]:
    """One problem for each op that cannot be called."""
    problems = []
    for node in {node.op: node for node in reversed(list(program.graph.walk()))}.values():
        try:
            if not node.op.startswith(("higher_order.", *targets.VMAP)):
                operators.resolve(node.op)
        except operators.Unavailable as error:
            problems.append(Problem(error.message, node.site))
    return problems[::-1]


def check_weights(program: Program) -> None:
    """Refuse a program that reads a weight whose values cannot be had."""
    problems = []
    for value in program.weight_inputs:
        target, weight = program.inputs[value].target, program.weight_of(value)
        if weight is None or not value.uses:
            continue
        if weight.type is None or weight.is_pickled:
            what = "an object" if program.inputs[value].kind is InputKind.OBJECT else "a tensor subclass"
            problems.append(Problem(f"the weight {target} is {what}: a pickle, which is never opened"))
        elif weight.blob.size < weight.type.extent or weight.type.device.kind == "meta":
            problems.append(Problem(f"the weight {target} has no data: it was exported on the meta device"))
    if problems:
        more = f", and {len(problems) - 1:,} more cannot be read" if problems[1:] else ""
        hint = "`lower-model diff` compares programs without running them"
        raise CannotLower(f"{program.label} cannot be run: {problems[0]}{more}", hint=hint)
