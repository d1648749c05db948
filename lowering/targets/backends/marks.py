"""Take the marks of encodings out of an ONNX graph: the Q and DQ pairs with a negative scale."""

from __future__ import annotations

import onnx_ir as ir


def _read_number(node: ir.Node) -> int | None:
    scale = node.inputs[1] if node.op_type == "QuantizeLinear" else None
    tensor = None if scale is None else ir.convenience.get_const_tensor(scale)
    return (
        int(-1 - number) if tensor is not None and tensor.size == 1 and (number := tensor.numpy().item()) < 0 else None
    )


def take_out(graph: ir.Graph) -> list[tuple[str, int]]:
    """Return the name of each tensor that has an encoding, with the encoding's number.

    An encoding holds for all who read a tensor. So a reader that wants another, or none, gets a tensor of its own.
    """
    marks = {node: number for node in graph.all_nodes() if (number := _read_number(node)) is not None}
    found: dict[ir.Value, int] = {}
    for node, number in marks.items():
        source, body = node.inputs[0], node.graph
        assert source is not None and body is not None
        is_agreed = all(marks.get(reader) == number for reader in source.consumers()) and not source.is_graph_output()
        tensor = source if found.get(source, number if is_agreed else None) == number else None
        for reader in node.outputs[0].consumers():
            result = reader.outputs[0]
            if tensor is None or result.is_graph_output():
                copy = ir.node("Identity", [tensor or source], name=reader.name)
                ir.convenience.replace_nodes_and_values(body, reader, [reader], [copy], [result], copy.outputs)
                found[copy.outputs[0]] = number
            else:
                ir.convenience.replace_all_uses_with(result, tensor)
                body.remove(reader, safe=True)
        if tensor is not None:
            found[tensor] = number
        body.remove(node, safe=True)
    return [(str(value.name), number) for value, number in found.items()]
