"""Tensors and their parameters as text and as JSON, with the numbers that the file stores."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from lowering.analysis.structure.frozen import name_frozen
from lowering.ir import subgraphs
from lowering.ir.codec.text import encode_float
from lowering.ir.graph import Node, Value, map_values
from lowering.ir.ops import families
from lowering.ir.program import Program
from lowering.passes.qdq import ops, records, stored
from lowering.passes.qdq.analysis import Analysis
from lowering.passes.qdq.params import Held, Numbers, Params
from lowering.passes.qdq.records import Record
from lowering.support.sections import Table


def module_of(node: Node) -> str:
    """PT2E gives a Q or DQ no module, so it counts as part of the first op that reads it."""
    while node.op in families.QDQ and node.results and node.results[0].uses:
        reader = next(iter(node.results[0].uses))
        if not reader.module and reader.op not in families.QDQ:
            break
        node = reader
    return node.module


def _find_module(value: Value) -> str:
    if value.producer:
        return value.producer.module
    reader = next((node for node in value.uses if node.op in families.QDQ), next(iter(value.uses), None))
    return module_of(reader) if reader else ""


def kind_text(params: Params) -> str:
    """Such as "int8[-8..7] per group of 32": all but the numbers, which differ from block to block."""
    bounds = params.quant_min, params.quant_max
    text = str(params.dtype)
    if bounds != ops.RANGES.get(params.dtype):
        text += "[" + "..".join(end.value.name if isinstance(end, Held) else f"{end:.10g}" for end in bounds) + "]"
    match params.granularity:
        case "channel":
            return f"{text} per channel, axis {params.axis}"
        case "group":
            return f"{text} per group of {params.axes[-1].block or 'a row'}"
        case "block":
            return f"{text} per block of {'x'.join(str(axis.block or '*') for axis in params.axes)}"
        case "token":
            return f"{text} per token"
    return text


def numbers_text(program: Program, params: Params, which: Numbers, digits: int = 4) -> str:
    found = stored.numbers(program, params, which)
    if not found:
        return "" if not isinstance(which, Held) else which.weight or "computed"
    low, high = min(found), max(found)
    return " to ".join(
        f"{end:.{digits}g}" if isinstance(end, float) else str(end) for end in dict.fromkeys((low, high))
    )


def params_text(program: Program, params: Params) -> str:
    scale, zero = (numbers_text(program, params, which) for which in (params.scale, params.zero_point))
    return f"{kind_text(params)} (scale {scale}" + (")" if zero == "0" else f", zero point {zero})")


def params_json(program: Program, params: Params, value: Value) -> Record:
    entry: Record = map_values(records.encode_params(params, value), lambda held: held.name)
    for key, which in (("scale", params.scale), ("zero_point", params.zero_point)):
        if isinstance(which, Held) and (found := stored.numbers(program, params, which)):
            entry[key] = {"weight": which.weight, "min": _encode_number(min(found)), "max": _encode_number(max(found))}
            if params.granularity in ("tensor", "channel"):
                entry[key]["values"] = [_encode_number(number) for number in found]
    return entry


def _encode_number(number: float) -> float | str:
    return encode_float(number) if isinstance(number, float) else number


def graph_path(value: Value) -> str:
    names, graph = [], value.graph
    while graph.owner is not None and graph.owner.graph is not None:
        names.append(graph.name)
        graph = graph.owner.graph
    return ".".join(reversed(names))


def _list_tensors(analysis: Analysis) -> Iterator[Value]:
    """Every quantized tensor once, in the order of use: a Q's or DQ's result only repeats its operand."""
    seen = set()
    for node in analysis.program.graph.walk():
        for value in (*node.operands, *node.results):
            if value in analysis.tensors and value not in seen and not analysis.repeats_operand(value):
                seen.add(value)
                yield value


def _weight_names(program: Program) -> dict[Value, str]:
    names = {value: program.inputs[value].target for value in program.weight_inputs}
    for graph in program.graph.graphs()[1:]:
        assert graph.owner is not None
        names |= {inner: names[outer] for inner, outer in subgraphs.bindings(graph.owner) if outer in names}
    return names


def _shorten(kind: str) -> str:
    for long, short in ((" per channel,", ","), (" per group of", ", group"), (" per block of", ", block")):
        kind = kind.replace(long, short)
    return re.sub(r"\[-(\d+)\.\.\1\]", r" ±\1", kind)


def tensors(analysis: Analysis) -> tuple[list[Table], list[Record]]:
    """A table for each module that holds layers, so that the names in it are short."""
    program, weights, frozen = analysis.program, _weight_names(analysis.program), name_frozen(analysis.program)
    modules: dict[str, list[Value]] = {}
    for value in _list_tensors(analysis):
        modules.setdefault(_find_module(value), []).append(value)
    rows: dict[str, list[tuple[str, ...]]] = {}
    entries: list[dict[str, Any]] = []
    parents = {module.path for node in program.graph.walk() for module in node.modules[:-1]}
    for module, values in modules.items():
        for value in values:
            params, origin, inherited = analysis.tensors[value]
            scale, zero = (numbers_text(program, params, which, 3) for which in (params.scale, params.zero_point))
            kind = _shorten(kind_text(params)) + (", inherited" if origin == "flow" else "")
            parent = module if module in parents else module.rpartition(".")[0]
            name = frozen.get(weights[value], weights[value]) if value in weights else f"{module}: {value.name}"
            name = name.removeprefix(f"{parent}.").removeprefix(f"{parent}: ")
            rows.setdefault(parent, []).append((name, kind, scale.replace(" to ", ".."), zero.replace(" to ", "..")))
            entries.append(
                {
                    "name": value.name,
                    "graph": graph_path(value),
                    "module": module,
                    "weight": weights.get(value),
                    "shape": records.static_shape(value),
                    "origin": origin,
                    "params": params_json(program, params, value),
                    "inherited": inherited and params_json(program, inherited, value),
                }
            )
    titles = {parent: f"Parameters in {parent}" if parent else "Parameters" for parent in rows}
    return [Table(titles[key], ["tensor", "quantized as", "scale", "zero"], rows[key], None) for key in rows], entries
