"""A record in one line, for listings of the graph. The seal stands for all that the line leaves out."""

from __future__ import annotations

from lowering.ir.types import DType
from lowering.passes.qdq import ops, records
from lowering.passes.qdq.records import Record
from lowering.support.sections import plural


def abridge(record: Record) -> str:
    """The record's values are spelt already. Raises an ordinary error if it is malformed."""
    if record["version"] != records.VERSION:
        raise ValueError("a record of another version")
    parts = [f"mode={record['mode']}"] if "mode" in record else []
    parts += [f"{plural(len(record['removed']), 'node')} removed"] if "removed" in record else []
    parts += ["stands in for a DQ"] if "stand_in" in record else []
    tensors = record.get("tensors", [])
    for position, entry in enumerate(tensors):
        if entry["params"]:
            name = entry["name"] if "op" not in record else f"result {position}" if tensors[1:] else "result"
            parts.append(f"{name} {'inherits' if entry['origin'] == 'flow' else 'is'} {_params(entry['params'])}")
    for key, edge in record.get("edges", {}).items():
        steps = ", then ".join(map(_params, edge["chain"] or filter(None, [edge["params"]]))) or "float"
        argument = key if "op" in record else f"output {key}"
        parts.append(f"{argument} reads {edge['source']} {'requantized to' if edge['requantize'] else 'as'} {steps}")
    parts += [f"subgraph: {abridge(record['graph'])}"] if "graph" in record else []
    parts += [f"seal {record['seal']}"] if "seal" in record else []
    return "; ".join(parts) or "no parameters"


def _params(entry: Record) -> str:
    def numbers(key: str) -> str:
        held = entry[key]
        return str((held.get("value") or held["weight"]) if type(held) is dict else held)

    text = entry["dtype"]
    if (entry["quant_min"], entry["quant_max"]) != ops.RANGES.get(DType[text]):
        text += f"[{numbers('quant_min')}..{numbers('quant_max')}]"
    words = [f"scale={numbers('scale')}"]
    words += [f"zero_point={numbers('zero_point')}"] if entry["zero_point"] != 0 else []
    if entry["granularity"] != "tensor":
        words.append(f"block={entry['block_size']}" if entry["axis"] is None else f"axis={entry['axis']}")
    words += [f"selection from {entry['selection']['offset']}"] if "selection" in entry else []
    words += [f"dequantized as {_params(entry['dequantize'])}"] if "dequantize" in entry else []
    return f"{text}({', '.join(words)})"
