"""Small programs in memory, and faults to plant in them."""

import torch

from lowering.archive.blobs import MemoryBlob
from lowering.bridge.exported import from_exported
from tests.programs import Function


def program(model, *args, dynamic=None, functional=False, **kwargs):
    if not isinstance(model, torch.nn.Module):
        model, dynamic = Function(model), dynamic and (tuple(dynamic),)
    exported = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic)
    return from_exported(exported.run_decompositions({}) if functional else exported)


def without_samples(original):
    original.samples = MemoryBlob(b"")
    return original


def with_op_after(original, node_name, op, **arguments):
    """A copy in which every user of a node's result reads `op` of it."""
    copy = original.copy()
    node = next(node for node in copy.graph.walk() if node.name == node_name)
    new = node.graph.add(op, {"self": node.result, **arguments}, node.result.type, before=node.next)
    new.metadata = node.metadata
    node.result.replace_uses(new.result, keep=[new])
    return copy
