"""The other side of `judge.py`. It reads the names of request files from standard input."""

import importlib
import logging
import os
import sys
import traceback
import warnings

import sympy
import torch
from torch.utils import _pytree as pytree


class Checker(torch.fx.Interpreter):
    """Compares what each node records with what it gives, in subgraphs too."""

    def __init__(self, module):
        super().__init__(module)
        self.sizes = {}

    def get_attr(self, target, args, kwargs):
        found = super().get_attr(target, args, kwargs)
        runs_eagerly = ("wrap_with_autocast", "wrap_with_set_grad_enabled")
        users = [user for node in self.graph.find_nodes(op="get_attr", target=target) for user in node.users]
        if isinstance(found, torch.fx.GraphModule) and all(str(user.target) in runs_eagerly for user in users):
            return lambda *inputs: Checker(found).run(*inputs)
        return found

    def call_function(self, target, args, kwargs):
        if target is torch.ops.higher_order.cond:
            return Checker(args[1] if args[0] else args[2]).run(*args[3])
        return super().call_function(target, args, kwargs)

    def run_node(self, node):
        result = super().run_node(node)
        recorded = node.meta.get("val")
        if node.op != "output" and isinstance(recorded, torch.Tensor):
            assert (recorded.dtype, recorded.dim()) == (result.dtype, result.dim()), (node, recorded, result.shape)
            for size, actual in zip(recorded.shape, result.shape, strict=True):
                assert self.agrees(size, actual), f"{node} records {recorded.shape} and gives {result.shape}"
        elif isinstance(recorded, torch.SymInt | int) and not isinstance(recorded, bool):
            assert self.agrees(recorded, result), f"{node} records {recorded} and gives {result}"
        return result

    def agrees(self, size, actual):
        if isinstance(size, int):
            return size == actual
        expr = sympy.sympify(size.node._expr.xreplace(self.sizes))
        if expr.is_Symbol:
            self.sizes[expr] = sympy.Integer(actual)
        return bool(expr.free_symbols) or int(expr) == actual


def answer(path, calls, imports):
    for name in imports:
        importlib.import_module(name)
    program = torch.export.load(path)
    module = program.module()
    outputs = []
    with torch.no_grad():
        if program.example_inputs:  # samples that are stale load well, and fail only when they are used
            torch.export._unlift._check_inputs_match(*program.example_inputs, program.call_spec.in_spec)
        for args, kwargs in calls:
            tokens = [torch.empty(0) for _ in program.graph_signature.input_tokens]
            flat = (*tokens, *program._graph_module_flat_inputs(args, kwargs))
            Checker(program.graph_module).run(*pytree.tree_map_only(torch.Tensor, torch.clone, flat))
            torch.manual_seed(0)
            outputs.append(pytree.tree_map_only(torch.Tensor, torch.clone, pytree.tree_leaves(module(*args, **kwargs))))
    assert "lowering" not in sys.modules
    return outputs


def serve():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            reply = {"outputs": answer(**torch.load(line.strip(), weights_only=False))}
        except Exception:
            reply = {"error": traceback.format_exc()}
        torch.save(reply, line.strip())
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    serve()
