"""The choice of strategies as an integer program, with sums for its weights, time and memory.

Steps that stand at the same place in equal blocks share their variables, so each distinct block is solved once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from math import prod

from lowering.analysis.sharding import footprint, machine
from lowering.analysis.sharding.flow import Flow, Role, Step
from lowering.analysis.sharding.memory import FragileMemory
from lowering.analysis.sharding.placements import PARTIAL, REPLICATED, Placement
from lowering.analysis.sharding.propagation import Strategies
from lowering.analysis.sharding.rules.kinds import Strategy
from lowering.analysis.sharding.transfers import Move, find_direct_move
from lowering.ir.graph import Value
from lowering.ir.paths import pattern_of
from lowering.passes.shard.search.solver import IntegerProgram, Sum

Options = dict[Placement, list[int]]  # the variables that give a port each placement
Moves = dict[int, Move]  # the variables that are 1 if a value is sent so


class Problem:
    """`others` are the strategies of the axes that are settled, each with its number of ranks."""

    def __init__(
        self,
        flow: Flow,
        memory: FragileMemory,
        choices: Mapping[Step, Iterable[Strategy]],
        ranks: int,
        others: Iterable[tuple[Mapping[Step, Strategy], int]],
    ) -> None:
        self._flow, self._ranks, self._others = flow, ranks, list(others)
        self.program = IntegerProgram()
        self._variables: dict[Step, dict[Strategy, int]] = {}
        self._add_steps(choices)
        self._known: dict[Hashable, Moves] = {}
        self.moves = {value: self._add_moves(value) for value in flow.sources}
        for step, port in (link for links in memory.links.values() for link in links):
            if step.role is not Role.WRITE_BACK:
                self._require_same(self._wants(step, port), self._holds(step.operands[port]))

    def _add_steps(self, choices: Mapping[Step, Iterable[Strategy]]) -> None:
        """A weight, or a node of no module, stands where its first reader does.

        A layer with no modules inside is no block: equal ones in a row are best split in turns.
        """
        parents = {step.node.module.rpartition(".")[0] for step in self._flow.steps}
        classes: dict[Hashable, int] = {}
        shared: list[dict[Strategy, int]] = []
        found: dict[Step, int] = {}
        counts = Counter[Hashable]()
        for step in reversed(self._flow.steps):
            module, kind = step.node.module, (step.node.op, *(value.tensor.shape for value in step.ports))
            readers = (use for value in step.results for use in self._flow.users[value])
            if not module and (reader := next(readers, None)):
                place: Hashable = found[reader[0]], reader[1]
            else:
                counts[module, kind] += 1
                name = "" if module in parents else module.rpartition(".")[2]
                place = pattern_of(module), name, counts[module, kind]
            found[step] = classes.setdefault((place, kind, frozenset(choices[step])), len(shared))
            if found[step] == len(shared):
                shared.append({strategy: self.program.add_variable(is_binary=True) for strategy in choices[step]})
                self.program.require(Sum().add(shared[-1].values()), 1, 1)
            self._variables[step] = shared[found[step]]

    def _options(self, step: Step, port: int) -> Options:
        found: Options = {}
        for strategy, variable in self._variables[step].items():
            found.setdefault(strategy[port] or REPLICATED, []).append(variable)
        return found

    def _holds(self, value: Value) -> Options:
        step, port = self._flow.sources[value]
        is_given = step.role is Role.INPUT
        return {REPLICATED: list(self._variables[step].values())} if is_given else self._options(step, port)

    def _wants(self, step: Step, port: int) -> Options:
        stored = self._flow.stored_in.get(step)
        return self._holds(stored) if stored else self._options(step, port)

    def _require_same(self, first: Options, second: Options) -> None:
        for placement in {**first, **second}:
            self.program.require(Sum().add(first.get(placement, ())).add(second.get(placement, ()), -1), 0, 0)

    def _add_moves(self, value: Value) -> Moves:
        """All readers share one collective. It is a direct one only if all that need a move want the same."""
        holds = self._holds(value)
        if holds.keys() == {REPLICATED}:
            return {}
        readers = [user for user in self._flow.users[value] if footprint.reads(*user)]
        wants = [self._wants(*user) for user in readers]
        key = repr(holds), frozenset(map(repr, wants))
        if key not in self._known:
            self._known[key] = {}
            for held in [placement for placement in holds if placement is not REPLICATED and wants]:
                self._known[key] |= self._add_moves_from(held, holds[held], wants)
        return self._known[key]

    def _add_moves_from(self, held: Placement, holding: list[int], wants: list[Options]) -> Moves:
        program = self.program
        moves = {program.add_variable(): Move.ALL_REDUCE if held is PARTIAL else Move.ALL_GATHER}
        for wanted in dict.fromkeys(placement for options in wants for placement in options):
            if move := find_direct_move(held, wanted, self._ranks):
                moves[variable := program.add_variable()] = move
                for options in wants:
                    content = [*options.get(wanted, ()), *options.get(held, ())]
                    program.require(Sum({variable: 1}).add(content, -1), most=0)
        for options in wants:
            program.require(Sum().add(moves).add(holding, -1).add(options.get(held, ())), least=0)
        return moves

    def _share(self, placement: Placement | None) -> float:
        return machine.share_of(placement, self._ranks)

    def size_of(self, value: Value) -> float:
        """The bytes that the other axes leave."""
        step, port = self._flow.sources[value]
        shares = (machine.share_of(chosen[step][port], ranks) for chosen, ranks in self._others if step in chosen)
        return value.tensor.nbytes * prod(shares)

    def held(self, value: Value) -> Sum:
        """The share of a value that the busiest rank has."""
        return Sum({at: self._share(placement) for placement, found in self._holds(value).items() for at in found})

    def sum_bytes(self, values: Iterable[Value]) -> Sum:
        total = Sum()
        for value in values:
            total.absorb(self.held(value), self.size_of(value))
        return total

    def sum_sent(self, values: Iterable[Value]) -> Sum:
        total = Sum()
        for value in values:
            total.add(self.moves[value], self.size_of(value))
        return total

    def sum_communication(self) -> Sum:
        """In seconds."""
        total = Sum()
        for value, moves in self.moves.items():
            total.absorb({at: machine.time_of(move, self.size_of(value), self._ranks) for at, move in moves.items()})
        return total

    def sum_computation(self) -> Sum:
        """In seconds."""
        total = Sum()
        for step in self._flow.steps:
            if seconds := machine.time_of_products(step):
                for chosen, ranks in self._others:
                    seconds *= min((machine.share_of(at, ranks) for at in chosen.get(step, ())), default=1)
                total.absorb({at: seconds * min(map(self._share, one)) for one, at in self._variables[step].items()})
        return total

    def add_peak(self, unit: float) -> int:
        """A variable that is at least the bytes of activations at any step, over `unit`."""
        peak, live = self.program.add_variable(), dict[Hashable, Sum]()
        starts, ends = dict[int, list[tuple[Hashable, Sum]]](), dict[int, list[Hashable]]()

        def add(key: Hashable, terms: Sum, first: int, last: int) -> None:
            starts.setdefault(first, []).append((key, terms))
            ends.setdefault(last, []).append(key)

        lifetimes = footprint.find_lifetimes(self._flow)
        for value, (first, last) in lifetimes.items():
            add(value, self.sum_bytes([value]), first, last)
        for value, moves in self.moves.items():
            if moves:
                indices = [user.index for user, port in self._flow.users[value] if footprint.reads(user, port)]
                shares = {at: footprint.count_copies(move, self._ranks) for at, move in moves.items()}
                add((value,), Sum().absorb(shares, self.size_of(value)), min(indices), max(indices))
        for at in range(len(self._flow.steps)):
            live.update(starts.get(at, ()))
            if at in starts:
                row = Sum({peak: -1})
                for terms in live.values():
                    row.absorb(terms, 1 / unit)
                self.program.require(row, most=0)
            for key in ends.get(at, ()):
                del live[key]
        return peak

    def sum_untidiness(self) -> Sum:
        """Among plans that cost the same, it prefers the one that leaves the least whole."""
        total = Sum()
        for value, (step, _) in self._flow.sources.items():
            if len(self._variables[step]) > 1:
                total.absorb(self.held(value))
        return total

    def read(self, solution: list[float]) -> Strategies:
        return {
            step: max(variables, key=lambda strategy: solution[variables[strategy]])
            for step, variables in self._variables.items()
            if step.role is not Role.WRITE_BACK
        }
