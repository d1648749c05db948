"""What the pass's report and `inspect` say about a quantized model. docs/qdq.md describes the JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from lowering.analysis import liveness
from lowering.analysis.structure.grouping import by_block
from lowering.ir.graph import Node, Value
from lowering.ir.paths import common_module
from lowering.ir.types import FLOATING
from lowering.passes.qdq import coverage, findings, listing
from lowering.passes.qdq.analysis import Analysis, Edge
from lowering.passes.qdq.records import Record, encode_round_trip
from lowering.support.sections import Table, plural, size_text

VERSION = 1
_OPS_SHOWN = 6


class Survey:
    """Lines, tables and JSON, added to topic by topic. Make it before the graph is folded."""

    def __init__(self, analysis: Analysis, selected: Callable[[Node], bool] = lambda node: True) -> None:
        self._analysis, self._program, self._selected = analysis, analysis.program, selected
        self.lines: list[str] = []
        self.tables: list[Table] = []
        self.counts: dict[str, int] = {}
        self.data: dict[str, Any] = {"version": VERSION}

    def overview(self) -> None:
        analysis = self._analysis
        found = coverage.measure(analysis, [node for node in self._program.graph.walk() if self._selected(node)])
        done, total = len(found.quantized), len(found.quantized) + len(found.floats)
        products = [sum(map(coverage.is_product, nodes)) for nodes in (found.quantized, found.floats)]
        line = f"{done:,} of {plural(total, 'compute op')} quantized ({_percent(done, total)})"
        if sum(products):
            line += f", and {products[0]:,} of the {sum(products):,} matrix products and convolutions"
        if found.weight_only:
            line += f"; {len(found.weight_only):,} more with only a weight quantized"
        self.lines.append(line)
        self.counts |= {
            "tensors": sum(not analysis.repeats_operand(value) for value in analysis.tensors),
            "compute_ops": total,
            "quantized_ops": done,
            "weight_only_ops": len(found.weight_only),
            "float_islands": len(found.islands),
        }
        self._islands = found.islands
        self._unused_weights()

    def details(self) -> None:
        """After `overview`."""
        self._findings()
        self._requantize_points()
        self._float_islands()
        counted = {"float island": "float_islands", "requantize point": "requantize_points", "finding": "findings"}
        self.lines.insert(1, ", ".join(plural(self.counts[key], noun) for noun, key in counted.items()))

    def _table(self, title: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        if merged := by_block(self._program, rows):
            self.tables.append(Table(title, columns, [(row[0] or "(top level)", *row[1:]) for row in merged]))

    def _unused_weights(self) -> None:
        program = self._program
        unused = {value for value in liveness.unused_weights(program) if _is_float(value)}
        blobs = {value: program.weights[program.inputs[value].target].blob for value in program.weight_inputs}
        freed = {blobs[value] for value in unused} - {blob for value, blob in blobs.items() if value not in unused}
        size, total = (sum(blob.size for blob in group) for group in (freed, set(blobs.values())))
        count = sum(blobs[value] in freed for value in unused)
        self.counts |= {"unused_float_weights": count, "unused_float_bytes": size, "weight_bytes": total}
        if size:
            self.lines.append(
                f"{plural(count, 'unused float weight')} in the file: {size_text(size)}, "
                f"{_percent(size, total)} of its tensor bytes; -p prune removes them"
            )

    def _findings(self) -> None:
        found = [finding for finding in findings.find(self._analysis) if self._selected(finding.node)]
        self.counts["findings"] = len(found)
        self.data["findings"] = [
            {"kind": finding.kind, "text": finding.text, **_place(finding.node)} for finding in found
        ]
        rows = ((listing.module_of(finding.node), finding.node.name, finding.text) for finding in found)
        self._table("Findings", ["module", "node", "what"], rows)

    def _requantize_points(self) -> None:
        program, tensors = self._program, self._analysis.tensors
        points = [
            (node, key, edge)
            for graph in program.graph.graphs()
            for node in (*graph.nodes(), graph.sink)
            for key, edge in self._analysis.edges.get(node, {}).items()
            if edge.requantizes and (node is graph.sink or self._selected(node))
        ]

        def row(node: Node, key: str, edge: Edge) -> tuple[str, ...]:
            own = tensors[edge.source].params
            steps = [params for step in edge.chain for params in ((step.quantize,) if step.agrees else step[:2])]
            start = int(self._analysis.agree(own, steps[0]))
            chain = ", then ".join(listing.params_text(program, params) for params in steps[start:])
            return node.module, f"{node.name}, {key}", listing.params_text(program, own), chain

        encode = partial(listing.params_json, program)
        self.counts["requantize_points"] = len(points)
        self.data["requantize"] = [
            {
                **_place(node),
                "argument": key,
                "source": edge.source.name,
                "from": encode(tensors[edge.source].params, edge.source),
                "chain": [encode_round_trip(trip, edge.source, encode) for trip in edge.chain],
            }
            for node, key, edge in points
        ]
        self._table("Requantize points", ["module", "node, argument", "from", "to"], (row(*point) for point in points))

    def _float_islands(self) -> None:
        islands = [(_common_module(nodes), nodes, Counter(map(_name_op, nodes))) for nodes in self._islands]
        self.data["float_islands"] = [
            {"module": module, "nodes": [node.name for node in nodes], "ops": dict(counts)}
            for module, nodes, counts in islands
        ]
        islands.sort(key=lambda island: -len(island[1]))
        rows = ((module, len(nodes), _ops_text(counts)) for module, nodes, counts in islands)
        self._table("Float islands", ["module", "ops", "which"], rows)


def _is_float(value: Value) -> bool:
    return value.is_tensor and value.tensor.dtype in FLOATING


def _percent(part: int, whole: int) -> str:
    return f"{min(round(100 * part / whole), 100 - (part < whole)) if whole else 0}%"


def _place(node: Node) -> Record:
    site = node.site
    return {"node": site.node, "op": node.op, "module": listing.module_of(node), "line": site.line}


def _name_op(node: Node) -> str:
    return node.packet.removeprefix("aten.")


def _ops_text(counts: Counter[str]) -> str:
    shown = [name + (f" x{count}" if count > 1 else "") for name, count in counts.most_common(_OPS_SHOWN)]
    return ", ".join([*shown, "..."] if len(counts) > _OPS_SHOWN else shown)


def _common_module(nodes: Sequence[Node]) -> str:
    """Of the nodes that have one: a pass that ran before may have left some with none."""
    return common_module(node.module for node in nodes if node.module)
