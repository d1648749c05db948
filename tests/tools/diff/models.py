"""Programs for the tests of `diff`: exported ones, and ones built straight in the IR."""

import json
import random
import zipfile

import torch
from torch import nn

from lowering.ir.graph import Graph
from lowering.ir.program import InputKind, InputSpec, OutputSpec, Program
from lowering.ir.trees import Tree
from lowering.ir.types import DType, TensorType

VECTOR = TensorType.dense(DType.float32, (4,))
_UNARY = ("aten.sin.default", "aten.cos.default", "aten.tanh.default")
_BINARY = ("aten.sub.Tensor", "aten.atan2.default")


class Block(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.up, self.down, self.edit = nn.Linear(4, 8), nn.Linear(8, 4), edit

    def forward(self, x):
        return x + self.down(self.edit(self.up(x).relu()))


class Stack(nn.Module):
    """`edits` has a function for each block, which it applies between its two layers."""

    def __init__(self, edits):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block(edit) for edit in edits)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Everything(nn.Module):
    """One of each thing that a file can say."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x, y, *, scale, mode):
        self.count.add_(1)
        if x.shape[0] % 2 == 0:
            x = x * 0.5
        first, second = self.fc(x).to(torch.float64).chunk(2, dim=1)
        z = torch.cond(x.sum() > 0, lambda a, b: a - b, lambda a, b: b - 2 * a, (first.clone(), second.clone()))
        return {"z": z * scale, "y": y[: x.shape[0]] + torch.tensor([1.0, 2.0]), "mode": mode}


def same(x):
    return x


def rewritten(source, destination, change):
    """Copy an archive. `change(name, data)` gives each member's new bytes."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return destination


def with_json(source, destination, raw):
    return rewritten(source, destination, lambda name, data: json.dumps(raw) if name.endswith("/model.json") else data)


def program_of(steps):
    """A program of two vectors. A step is an op and its arguments: floats, or the positions of earlier values."""
    graph = Graph()
    values = graph.inputs[:] = [graph.new_value(name, VECTOR) for name in "xy"]
    for op, *args in steps:
        named = {
            name: values[arg] if type(arg) is int else arg for name, arg in zip(("self", "other"), args, strict=False)
        }
        values.append(graph.add(op, named, VECTOR).result)
    graph.outputs = [values[-1]]
    module = {"signature": {}, "module_call_graph": []}
    inputs = dict.fromkeys(graph.inputs, InputSpec(InputKind.USER))
    return Program(
        graph, inputs, [OutputSpec()], Tree.of_call(2), Tree(), ["x", "y"], {}, [], [], {"graph_module": module}
    )


def random_steps(count, seed, reach=6):
    """Few kinds of op, no weights and no modules: nothing for an alignment to hold on to."""
    generator, steps = random.Random(seed), []
    for last in range(1, count + 1):
        if generator.random() < 0.5:
            steps.append((generator.choice(_UNARY), last))
        else:
            steps.append((generator.choice(_BINARY), last, generator.randint(max(0, last - reach), last - 1)))
    return steps


def insert_after(program, positions, op):
    """Put a unary op after some nodes, for all their users."""
    nodes = program.graph.nodes()
    for position in positions:
        value = nodes[position].result
        new = program.graph.add(op, {"self": value}, VECTOR, before=nodes[position].next)
        value.replace_uses(new.result, keep=[new])
    return program
