"""Work out what each stage takes from earlier ones and gives to later ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lowering.errors import CannotLower, Problem
from lowering.ir.expressions import Sym, Symbol, source
from lowering.ir.graph import Arg, Node, Value, values_in
from lowering.ir.ops import effects
from lowering.ir.program import InputKind, OutputSpec, Program
from lowering.ir.sizes import Sizes
from lowering.ir.types import ObjectType, ScalarType, expressions_in, sizes_in
from lowering.rewrite.cutting.holdings import Holdings


@dataclass
class Stage:
    nodes: list[Node]
    weights: list[Value] = field(default_factory=list)
    tokens: list[Value] = field(default_factory=list)  # each stage orders its own effects
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Arg] = field(default_factory=list)
    writes: list[tuple[OutputSpec, Value]] = field(default_factory=list)  # the new contents of the state that it owns


def symbols_of(values: Iterable[Value]) -> set[str]:
    return {symbol for value in values for size in expressions_in(value.type) for symbol in size.symbols}


def _sizes_shown(value: Value) -> list[Sym]:
    """The sizes that a caller can read off a value."""
    if isinstance(value.type, ScalarType) and value.type.kind != "int":
        return []
    return [size for size in sizes_in(value.type) if isinstance(size, Sym)]


class Flow:
    """`runs` are the graph's nodes in order, cut into stages. The last ends with the graph's sink.

    `owners` has the stage that is to write each piece of a functional program's state. The last returns the others.
    """

    def __init__(
        self,
        program: Program,
        holdings: Holdings,
        runs: Sequence[Sequence[Node]],
        owners: Mapping[Value, int] | None = None,
    ) -> None:
        self.program, self.holdings = program, holdings
        graph = program.graph
        self.stages = [Stage([node for node in run if node is not graph.sink]) for run in runs]
        self._home = {
            value: at for at, stage in enumerate(self.stages) for node in stage.nodes for value in node.results
        }
        self._position = {node: at for at, node in enumerate(graph.nodes())}
        self._order = {value: at for at, value in enumerate(graph.values())}
        self._tokens = {value for value, spec in program.inputs.items() if spec.kind is InputKind.TOKEN}
        self._tokens |= {node.results[0] for node in graph if node.op == "higher_order.with_effects"}
        self._sources: dict[str, Value] = {}  # for each symbol, the first value that shows it
        for value in (*program.user_inputs, *self._home):
            for size in _sizes_shown(value):
                if size.name or value.producer is None:
                    self._sources |= dict.fromkeys(size.symbols - self._sources.keys(), value)
        self._sizes = Sizes()
        self._carriers: dict[str, Value] = {}
        self.results: list[Arg] = []  # of the last stage
        self.result_specs: list[OutputSpec] = []
        wanted = self._assign_outputs(owners or {})
        for at, stage in enumerate(self.stages):
            self._gather(at, stage, wanted[at])
        self.stages[0].inputs = program.user_inputs
        self.state = [value for value in holdings.weights if value in self._home and value.is_tensor]
        passed = dict.fromkeys(value for stage in self.stages for value in stage.inputs)
        self.stages[-1].outputs = list(self.results)
        # The caller writes to the state that has no owner, and so must be given it.
        returned = {spec.target for spec in self.result_specs if spec.kind != "user_input_mutation"}
        passed |= dict.fromkeys(value for value in self.state if program.inputs[value].target in returned)
        for value in (value for value in passed if value in self._home):
            self.stages[self._home[value]].outputs.append(value)

    def _assign_outputs(self, owners: Mapping[Value, int]) -> list[list[Value]]:
        """Return what each stage needs for its outputs."""
        program, wanted = self.program, [list[Value]() for _ in self.stages]
        by_target = {program.inputs[value].target: value for value in program.weight_inputs}
        for output, spec in zip(program.graph.outputs, program.outputs, strict=True):
            state = None if spec.kind == "user_input_mutation" else by_target.get(spec.target)
            if state is not None and state in owners:
                self.stages[owners[state]].writes.append((spec, output))
                wanted[owners[state]] += [state, output]
            elif spec.kind != "token":
                self.results.append(output)
                self.result_specs.append(spec)
                wanted[-1] += values_in([output, state])
        return wanted

    def _gather(self, at: int, stage: Stage, wanted: list[Value]) -> None:
        nodes, seen = list(stage.nodes), set()
        needed = [*(value for node in nodes for value in self._needs(node, at)), *wanted]
        for value in needed:
            if value in seen or (value.producer is not None and self._home[value] == at):
                continue
            seen.add(value)
            if value in self._tokens:
                stage.tokens.append(value)
            elif value in self.holdings.weights and value not in self._home:
                self._store(value, at, stage)
            elif isinstance(value.type, ScalarType) and value.type.kind != "int":
                needed += self._repeat(value, nodes)
            elif isinstance(value.type, ObjectType) and self._home.get(value) != at:
                problem = Problem("a stage cannot pass an object on", next(iter(value.uses)).site)
                raise CannotLower(f"the object {value.name} is used by two stages", problems=[problem])
            elif self._home.get(value) != at:
                stage.inputs.append(value)
        stage.weights.sort(key=self._order.__getitem__)
        stage.inputs.sort(key=self._order.__getitem__)
        stage.nodes = sorted(dict.fromkeys(nodes), key=self._position.__getitem__)
        if at:
            carriers = self._carriers_for(at, stage)
            stage.inputs = list(dict.fromkeys([*carriers, *stage.inputs]))

    def _needs(self, node: Node, at: int) -> Sequence[Value]:
        mentioned = (value for value in values_in(node.annotations) if self._home.get(value, 0) <= at)
        return [*node.operands, *mentioned] if node.annotations else node.operands

    def _store(self, value: Value, at: int, stage: Stage) -> None:
        if self.holdings.is_state(value):
            sharing = self.holdings.state[self.holdings.weights[value].blob]
            self._home |= dict.fromkeys(sharing, at)
            stage.weights += sharing
        else:
            stage.weights.append(value)

    def _repeat(self, value: Value, nodes: list[Node]) -> Sequence[Value]:
        """A `.pt2` file can take integers, but no float or bool. So the stage computes such a number again."""
        node = value.producer
        if node is None or not effects.is_pure(node) or any(map(self.holdings.memory.is_written, node.operands)):
            site = node.site if node else None
            problem = Problem("it cannot be computed again, and only tensors and integers pass", site)
            raise CannotLower(f"the number {value.name} is needed in a later stage", problems=[problem])
        nodes.append(node)
        return node.operands

    def _carriers_for(self, at: int, stage: Stage) -> list[Value]:
        """PyTorch must learn each symbol from an input that is just that symbol, before any that is made from it."""
        shown = [size for value in stage.inputs for size in _sizes_shown(value)]
        plain = {size.name for size in shown} - {symbol for size in shown if not size.name for symbol in size.symbols}
        used = symbols_of([*stage.inputs, *(value for node in stage.nodes for value in node.results)])
        known = (symbol for symbol in sorted(used - plain) if symbol in self._sources)
        return [self._carrier(symbol) for symbol in known if self._home.get(self._sources[symbol], 0) < at]

    def _carrier(self, symbol: str) -> Value:
        """An integer that holds a symbol. The stage that first shows the symbol gains the nodes that read it."""
        if symbol not in self._carriers:
            shows = self._sources[symbol]
            at, bare = self._home.get(shows, 0), Sym(source(Symbol(symbol)))
            carrier = self._carriers[symbol] = self._sizes.value(bare, self.program.graph.sink, [shows])
            made = [carrier]
            for value in made:
                made += value.producer.operands if value.producer and value not in self._home else ()
            for value in reversed(made):
                if value.producer and value not in self._home:
                    self._home[value] = at
                    self.stages[at].nodes.append(value.producer)
        return self._carriers[symbol]
