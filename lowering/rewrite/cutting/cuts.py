"""Choose where to cut. A stage is a run of consecutive nodes, so writes, asserts and random draws keep their order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from lowering.analysis.structure.scopes import Scope
from lowering.analysis.structure.stacks import Structure
from lowering.archive.blobs import Blob
from lowering.errors import CannotLower, Problem
from lowering.ir import targets
from lowering.ir.graph import Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import Program
from lowering.rewrite.cutting.balancing import balance
from lowering.rewrite.cutting.holdings import Holdings
from lowering.support.sections import plural, size_text


@dataclass
class Piece:
    nodes: list[Node] = field(default_factory=list)
    blobs: dict[Blob, int] = field(default_factory=dict)  # with the bytes of each
    blocks: dict[Scope, None] = field(default_factory=dict)
    modules: dict[str, None] = field(default_factory=dict)  # whole blocks, and otherwise layers, by path
    size: int = 0

    def size_with(self, other: Piece) -> int:
        return self.size + sum(size for blob, size in other.blobs.items() if blob not in self.blobs)

    def absorb(self, other: Piece) -> None:
        self.size = self.size_with(other)
        self.nodes += other.nodes
        self.blobs |= other.blobs
        self.blocks |= other.blocks
        self.modules |= other.modules


class Cutter:
    def __init__(self, program: Program, holdings: Holdings) -> None:
        self._graph, self._holdings = program.graph, holdings
        self._static = self._find_static()
        self._delay_static()
        self.structure = Structure(program)

    def _find_static(self) -> set[Node]:
        """The nodes that compute from unchanging weights alone, as one that dequantizes or transposes a weight does."""
        static: set[Node] = set()

        def is_fixed(value: Value) -> bool:
            is_weight = value in self._holdings.weights and not self._holdings.is_state(value)
            return (is_weight or value.producer in static) and not self._holdings.memory.is_written(value)

        for node in self._graph:
            if node.operands and all(map(is_fixed, node.operands)):
                if node.op == effects.METADATA_ASSERT:  # it held at export, and would tie the weight to this place
                    self._graph.remove(node)
                elif effects.is_pure(node):
                    static.add(node)
        return static

    def _delay_static(self) -> None:
        """A quantizer dequantizes every weight at the start of the graph. Move such work to where it is needed."""
        nodes = [*self._graph.nodes(), self._graph.sink]
        place = {node: at for at, node in enumerate(nodes)}
        first = list(nodes)  # at each place, the earliest of the node and those that were moved before it
        for node in reversed(nodes):
            users = [user for value in node.results for user in (*value.uses, *(value.mentions or ()))]
            at = min(map(place.__getitem__, users), default=0)
            if node in self._static and not node.module and at > place[node]:
                self._graph.insert(node, before=first[at])
                place[node], first[at] = at, node

    def stages(self, *, by_layer: bool, blocks: int | None, max_bytes: int | None) -> list[Piece]:
        nodes = [*self._graph.nodes(), self._graph.sink]
        pieces = self._cut_at_layers(nodes) if by_layer else self._cut_at_blocks(nodes)
        if max_bytes is not None:
            pieces = self._fit(pieces, max_bytes)
        stages: list[Piece] = []
        for piece in pieces:
            if stages and _fits(stages[-1], piece, blocks, max_bytes):
                stages[-1].absorb(piece)
            else:
                stages.append(piece)
        for stage in stages:
            _check_vmaps_close(stage.nodes)
        return stages

    def balanced(self, count: int, *, by_layer: bool = False, max_bytes: int | None = None) -> list[Piece]:
        """So many stages, of which the heaviest is as light as can be. Blocks stay whole if there are enough."""
        nodes = [*self._graph.nodes(), self._graph.sink]
        cuts = (self._cut_at_blocks, self._cut_at_layers, self._cut_at_calls)
        problem = ""
        for cut in cuts[1:] if by_layer else cuts:
            if len(pieces := cut(nodes)) < count:
                problem = f"the program has weights for at most {plural(len(pieces), 'stage')}, not {count}"
                continue
            stages = [_join(pieces[span.start : span.stop]) for span in balance([p.blobs for p in pieces], count)]
            heaviest = max(stage.size for stage in stages)
            if max_bytes is None or heaviest <= max_bytes:
                for stage in stages:
                    _check_vmaps_close(stage.nodes)
                return stages
            problem = f"of {plural(count, 'stage')}, one needs {heaviest:,} bytes of weights, which is over max_bytes"
        raise CannotLower(problem)

    def _make_piece(self, nodes: Iterable[Node]) -> Piece:
        piece = Piece(list(nodes))
        piece.blobs = self._holdings.sizes(self._holdings.blobs(piece.nodes))
        piece.blocks = dict.fromkeys(filter(None, map(self.structure.block_of, piece.nodes)))
        readers = (self.structure.scopes.of(node).path for node in piece.nodes if self._holdings.read_by(node))
        piece.modules = dict.fromkeys(filter(None, readers))
        piece.size = sum(piece.blobs.values())
        return piece

    def _cut_at_blocks(self, nodes: list[Node]) -> list[Piece]:
        """Each block, with the lighter layers that follow it. The layers at either end get pieces of their own."""
        runs = [self._make_piece(run) for _, run in groupby(nodes, self.structure.block_of)]
        for run in runs:
            run.modules = {block.path: None for block in run.blocks} or run.modules
        heaviest = max((run.size for run in runs if run.blocks), default=0)
        pieces = runs[:1]
        for run in runs[1:]:
            last = pieces[-1]
            if run.blocks:
                joins = run.blocks == last.blocks or not (last.blobs or last.blocks)
            else:
                joins = not run.blobs or (run.size <= heaviest and run is not runs[-1])
            if joins:
                last.absorb(run)
            else:
                pieces.append(run)
        return pieces

    def _cut_at_layers(self, nodes: list[Node]) -> list[Piece]:
        """Each module that reads weights, with the weightless nodes that follow it."""
        return self._join_weightless(self._make_piece(run) for _, run in groupby(nodes, self.structure.scopes.of))

    def _cut_at_calls(self, nodes: list[Node]) -> list[Piece]:
        """Each node that reads weights, together with the nodes that prepare weights for it."""
        runs: list[list[Node]] = [[]]
        for node in nodes:
            runs[-1].append(node)
            if node not in self._static:
                runs.append([])
        return self._join_weightless(map(self._make_piece, runs))

    @staticmethod
    def _join_weightless(runs: Iterable[Piece]) -> list[Piece]:
        pieces = [Piece()]
        for run in runs:
            if pieces[-1].blobs and not run.blobs.keys() <= pieces[-1].blobs.keys():
                pieces.append(run)
            else:
                pieces[-1].absorb(run)
        return pieces

    def _fit(self, pieces: list[Piece], limit: int) -> list[Piece]:
        """Cut what is too heavy into layers, and a layer that is too heavy into calls."""
        for cut in (self._cut_at_layers, self._cut_at_calls):
            pieces = [part for piece in pieces for part in (cut(piece.nodes) if piece.size > limit else [piece])]
        if (worst := max(pieces, key=lambda piece: piece.size)).size > limit:
            node = max(worst.nodes, key=lambda node: self._holdings.size_of(self._holdings.blobs([node])))
            raise CannotLower(
                f"no stage can be smaller than {size_text(worst.size)}",
                problems=[Problem(f"one call needs {worst.size:,} bytes of weights", node.site)],
                hint=f"max_bytes={worst.size} is the least that works; -p cast before it makes weights smaller",
            )
        return pieces


def _join(pieces: Iterable[Piece]) -> Piece:
    whole = Piece()
    for piece in pieces:
        whole.absorb(piece)
    return whole


def _check_vmaps_close(nodes: list[Node]) -> None:
    opened = []
    for node in nodes:
        if node.op == targets.OPENS_VMAP:
            opened.append(node)
        elif node.op == targets.CLOSES_VMAP:
            del opened[-1:]
    if opened:
        raise CannotLower(
            "a stage would end inside torch.vmap",
            problems=[Problem("it starts here", opened[0].site)],
            hint="make the stages larger, or export the program after run_decompositions(), which removes vmap",
        )


def _fits(stage: Piece, piece: Piece, blocks: int | None, max_bytes: int | None) -> bool:
    if max_bytes is not None and stage.size_with(piece) > max_bytes:
        return False
    if blocks is None:
        return max_bytes is not None
    count = len(stage.blocks) + sum(block not in stage.blocks for block in piece.blocks)
    return bool(stage.blocks) == bool(piece.blocks) and count <= blocks
