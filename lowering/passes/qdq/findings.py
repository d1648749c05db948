"""What is wrong with a model's parameters, or will be for an integer back end."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from lowering.errors import Problem
from lowering.ir.graph import Node
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.qdq import flow, ops, stored
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.params import Params


class Finding(NamedTuple):
    kind: str  # a promise: docs/qdq.md lists them
    text: str
    node: Node


def find(analysis: Analysis) -> list[Finding]:
    findings: list[Finding] = []
    for node in analysis.program.graph.walk():
        if node in analysis.calls:
            findings += _check_call(analysis, node)
        elif ops.is_fake_quantize(node):
            findings.append(Finding("not_converted", "it only simulates quantization", node))
        elif node in analysis.edges and flow.chosen_from(node):
            findings += _check_move(analysis, node)
    return findings


def list_problems(program: Program) -> list[Problem]:
    return [Problem(finding.text, finding.node.site) for finding in find(Analysis(program))]


def _check_call(analysis: Analysis, node: Node) -> Iterator[Finding]:
    params, written = analysis.calls[node], analysis.tensors.get(node.arg(0))
    if node.op in families.DEQUANTIZE and written and written.params is not params:
        if differences := stored.differences(analysis.program, written.params, params):
            other = "another DQ of its codes" if written.origin == "dequantize" else "its Q"
            yield Finding("dq_mismatch", f"the DQ disagrees with {other} in {_join_names(differences)}", node)
        else:
            return  # the numbers were checked there
    yield from (Finding(kind, text, node) for kind, text in _check_numbers(analysis, params))


def _check_numbers(analysis: Analysis, params: Params) -> Iterator[tuple[str, str]]:
    scales, zeros, lows, highs = (
        stored.numbers(analysis.program, params, which)
        for which in (params.scale, params.zero_point, params.quant_min, params.quant_max)
    )
    if scales and not (math.isfinite(sum(scales)) and min(scales) > 0):
        if bad := [at for at, scale in enumerate(scales) if not 0 < scale < math.inf]:
            yield "bad_scale", f"{_name_bad('scale', bad, len(scales))} is {scales[bad[0]]:g}"
    if not lows or not highs:
        return
    low, high = lows[0], highs[0]
    least, most = ops.RANGES.get(params.dtype, (-math.inf, math.inf))
    if not least <= low < high <= most:
        yield "bad_range", f"{low:g} to {high:g} is not a range of {params.dtype}"
    elif zeros and not all(low <= zero <= high for zero in set(zeros)):
        bad = [at for at, zero in enumerate(zeros) if not low <= zero <= high]
        which = _name_bad("zero point", bad, len(zeros))
        yield "zero_point_out_of_range", f"{which} is {zeros[bad[0]]:g}, outside {low:g} to {high:g}"


def _name_bad(noun: str, bad: list[int], count: int) -> str:
    if count == 1:
        return f"the {noun}"
    return f"{noun} {bad[0]} of {count:,}" + (f" (and {len(bad) - 1:,} more)" if bad[1:] else "")


def _check_move(analysis: Analysis, node: Node) -> Iterator[Finding]:
    """Back ends run these ops on the codes, and so cannot change the parameters there."""
    flowing, name = analysis.flowing(node), node.packet.rpartition(".")[2]
    given = [flowing[value] for value in flow.chosen_from(node) if value in flowing]
    if not given:
        return
    program = analysis.program
    if between := _merge_names(stored.differences(program, given[0], other) for other in given):
        yield Finding("inputs_differ", f"the inputs of {name} differ in {_join_names(between)}", node)
    for position, value in enumerate(node.results):
        if not (own := analysis.tensors.get(value)) or own.origin != "quantize":
            continue
        if own.inherited:
            differences = stored.differences(program, own.inherited, own.params)
        elif flow.is_join(node) or node.packet in flow.MAX_POOLS:
            differences = _merge_names(
                stored.differences(program, other, own.params) for other in given if not other.axes
            )
        elif flow.through(node, given[0])[position] is None and not own.params.axes:
            differences = ["granularity"]
        else:
            continue
        if differences:
            output = f"output {position}" if len(node.results) > 1 else "output"
            yield Finding(
                "params_change", f"the input and {output} of {name} differ in {_join_names(differences)}", node
            )


def _merge_names(lists: Iterator[list[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in lists for name in names))


def _join_names(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
