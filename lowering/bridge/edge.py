"""A live program in ExecuTorch's Edge dialect to ATen ops and back, since PyTorch's serializer cannot carry it."""

from __future__ import annotations

import copy
from importlib import import_module
from typing import Any

from torch import fx
from torch._export.verifier import Verifier
from torch._ops import OpOverload
from torch.export import ExportedProgram


def is_edge(exported: ExportedProgram) -> bool:
    return bool(exported.dialect == "EDGE")


def _graph_modules(root: fx.GraphModule) -> list[fx.GraphModule]:
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def to_aten(exported: ExportedProgram) -> ExportedProgram:
    """A copy that shares the weights."""
    plain = copy.copy(exported)
    plain._graph_module, plain._verifiers = copy.deepcopy(exported.graph_module), [Verifier]
    for module, original in zip(*map(_graph_modules, (plain.graph_module, exported.graph_module)), strict=True):
        for node, known in zip(module.graph.nodes, original.graph.nodes, strict=True):
            node.name = known.name  # a deep copy may rename, and the signature would not follow
            if type(node.target).__name__ == "EdgeOpOverload":
                node.target = node.target._op
        module.recompile()
    return plain


def from_aten(exported: ExportedProgram, original: ExportedProgram) -> ExportedProgram:
    """In place. The ops that `original` calls directly, such as size queries, stay as they are."""
    dialect: Any = import_module("executorch.exir.dialects._ops").ops.edge
    direct = {node.target for module in _graph_modules(original.graph_module) for node in module.graph.nodes}
    for module in _graph_modules(exported.graph_module):
        for node in module.graph.nodes:
            if isinstance(op := node.target, OpOverload) and op not in direct:
                packet = getattr(getattr(dialect, op.namespace), op.overloadpacket.__name__)
                node.target = getattr(packet, op._overloadname)
        module.recompile()
    exported._verifiers = original.verifiers
    return exported
