"""The ops with which a signal is cut into frames and put together again, in forms that back ends take.

Models frame by hand with `unfold`, and so does PyTorch's own decomposition of `stft` and `istft`.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from lowering.ir.graph import Node, values_in
from lowering.ir.ops.effects import is_transform
from lowering.ir.types import DType
from lowering.passes.complex import regions
from lowering.rewrite.axes import frames_of
from lowering.rewrite.editor import Editor


def _gather_frames(x: Tensor, dim: int, size: int, hop: int) -> Tensor:
    dim %= x.dim()
    return frames_of(x, size, hop) if dim == x.dim() - 1 else frames_of(x.movedim(dim, -1), size, hop).movedim(-2, dim)


def prepare(editor: Editor, chosen: Callable[[Node], bool]) -> None:
    """Real ops are changed only in a program with a transform."""
    graph = editor.program.graph
    nodes = [node for node in graph.walk() if node.op in ("aten.unfold.default", "aten.index_put.default")]
    if nodes and not any(map(is_transform, graph.walk())):
        nodes = list(filter(regions.is_complex, nodes))
    for node in filter(chosen, nodes):
        if node.packet == "aten.index_put":  # ONNX scatters by int64 only
            narrow = [index for index in values_in(node.arg("indices")) if index.tensor.dtype is DType.int32]
            node.substitute({index: editor.call(Tensor.long, index, before=node) for index in narrow})
        elif node.operands[0].tensor.rank and node.arg("size") and not editor.memory.is_pinned(node.result):
            editor.expand(node, _gather_frames, *map(node.arg, ("self", "dimension", "size", "step")))
