"""The interpreter as verification needs it: seeded, bounded in turns, time and memory, and able to round otherwise."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowering.bridge import higher_order, operators, stand_ins
from lowering.bridge.interpreter import Interpreter, Observer, RunError, RunResult, Values
from lowering.bridge.state import carry_state
from lowering.errors import CannotLower, LoweringError, Problem
from lowering.ir import targets
from lowering.ir.expressions import Sym
from lowering.ir.graph import Graph, Node
from lowering.ir.ops import effects, families
from lowering.ir.program import InputKind, Program
from lowering.ir.subgraphs import AUTOCAST
from lowering.ir.types import ScalarType
from lowering.tools.verification.jitter import Jitter
from lowering.tools.verification.memory import check_fits
from lowering.tools.verification.shapes import count_elements, sizes_of

TURNS = 20_000  # of all the while loops of one run, unless there is a deadline
_FILLER = 7  # for unwritten memory: the same in each run, and not the 0 that a faulty program may count on


class Endless(RunError):
    """A loop did not end."""


class Runner(Interpreter):
    """Runs one program once. `seed` is that of its random ops."""

    def __init__(
        self, deadline: float | None, *, observe: Observer | None = None, jitter: Jitter | None = None, seed: int = 0
    ) -> None:
        super().__init__({"higher_order.while_loop": self._run_loop, AUTOCAST: _run_autocast}, observe)
        self._deadline, self._turns = deadline, 0
        self._jitter, self.seed = jitter, seed
        self._sizes: dict[str, Any] = {}
        self.entered: set[Graph] = set()

    def run(self, program: Program, inputs: Sequence[Any], earlier: Sequence[Sequence[Any]] = ()) -> RunResult:
        """The inputs are left as they were. Calls on the `earlier` ones come first, and are not observed."""
        with seeded(self.seed):
            for items in earlier:
                with self.unobserved():
                    program = carry_state(program, self._run_once(program, items))
            return self._run_once(program, inputs)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        observe, self._observe = self._observe, None
        yield
        self._observe, self._turns = observe, 0

    def _run_once(self, program: Program, inputs: Sequence[Any]) -> RunResult:
        self._sizes = sizes_of(dict(zip(program.user_inputs, inputs, strict=True)))
        copies = copies_of(inputs)
        if self._jitter:
            copies = list(map(self._jitter.perturb, copies))
        if self._observe:
            for value, item in zip(program.user_inputs, copies, strict=True):
                self._observe(value, item)
        try:
            return super().run(program, copies)
        except operators.Unavailable as error:
            problems = _find_unavailable_ops(program) or error.problems
            raise CannotLower(f"{program.label} cannot be run here", problems=problems, hint=error.hint) from error

    def run_graph(self, graph: Graph, values: Values) -> list[Any]:
        self.entered.add(graph)
        return super().run_graph(graph, values)

    def step(self, node: Node, values: Values) -> None:
        self._check_time()
        is_fresh = not node.op.startswith("higher_order.") and not effects.aliased_by(node)
        for value in node.results if is_fresh else ():
            if value.is_tensor:
                elements = count_elements(value.tensor.shape, self._sizes)
                check_fits(elements * value.tensor.dtype.itemsize, f"the value {value.name}")
        jitter = self._jitter if is_fresh and not self._batching.levels else None
        perturbed = jitter.perturb_operands(node, values) if jitter else {}
        exact = {value: values[value] for value in perturbed}
        values.update(perturbed)
        try:
            super().step(node, values)
        except LoweringError:
            raise
        except Exception as error:  # a custom op may raise anything
            problem = Problem(f"{type(error).__name__}: {error}", node.site)
            raise RunError(f"{node.site.op} failed", problems=[problem]) from error
        values.update(exact)
        is_transform = effects.is_transform(node)
        for value in node.results:
            value_type = value.type
            if isinstance(value_type, ScalarType) and isinstance(value_type.value, Sym) and value_type.value.name:
                self._sizes[value_type.value.name] = values[value]
            elif node.packet in families.UNINITIALIZED and values[value].layout == torch.strided:
                values[value].fill_(_FILLER)
            elif jitter:
                values[value] = jitter.perturb(values[value], whole=is_transform, mixed=is_transform)

    def _check_time(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise CannotLower("verification did not end in the time given", hint="give a longer --timeout")

    def _run_loop(self, condition: Any, body: Any, carried: Sequence[Any], extra: Sequence[Any]) -> Any:
        def counted(*args: Any) -> Any:
            self._turns += 1
            self._check_time()
            if self._deadline is None and self._turns > TURNS:
                hint = "`lower-model verify --timeout SECONDS` lifts this limit"
                raise Endless(f"a while_loop has not ended after {TURNS:,} turns", hint=hint)
            return body(*args)

        return higher_order.while_loop(condition, counted, carried, extra)


def copies_of(items: Sequence[Any]) -> list[Any]:
    return [item.clone() if isinstance(item, torch.Tensor) else item for item in items]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Both programs draw the same random numbers, and the caller's stream goes on as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _run_autocast(device: str, dtype: Any, enabled: bool, cached: bool | None, body: Any, *args: Any) -> Any:
    """The CPU's autocast stands in for any device's, in both programs."""
    with torch.autocast("cpu", dtype if enabled else None, enabled, cached):
        return body(*args)


def _find_unavailable_ops(program: Program) -> list[Problem]:
    """One problem for each op that cannot be called."""
    problems = []
    for node in {node.op: node for node in reversed(list(program.graph.walk()))}.values():
        try:
            if not node.op.startswith(("higher_order.", *targets.VMAP)):
                stand_ins.resolve(node.op)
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
            problems.append(Problem(f"the weight {target} has no data: {weight.absence}"))
    if problems:
        more = f", and {len(problems) - 1:,} more cannot be read" if problems[1:] else ""
        hint = "`lower-model diff` compares programs without running them"
        raise CannotLower(f"{program.label} cannot be run: {problems[0]}{more}", hint=hint)
