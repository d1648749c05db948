"""The other side of `ranks.py`. For each request it forks a process for each rank; they meet on loopback."""

import importlib
import logging
import os
import runpy
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo
import torch._export.serde.serialize
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch.utils import _pytree as pytree

Checker = runpy.run_path(str(Path(__file__).parents[2] / "stock_process.py"))["Checker"]


def copied(tree):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def load_stock(folder, rank, call):
    """Each node's recorded shape is checked against the value that flows."""
    program = torch.export.load(Path(folder, f"rank{rank}.pt2"))
    Checker(program.graph_module).run(*copied(program._graph_module_flat_inputs(*call)))
    assert "lowering" not in sys.modules
    return program.module()


@torch.no_grad()
def answer(rank, store, folder, ranks, calls, imports, stock, seeds, backend):
    for name in imports:
        importlib.import_module(name)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), ranks, rank)
    model = load_stock(folder, rank, calls[-1]) if stock else importlib.import_module("lowering.runtime").load(folder)
    torch.manual_seed(seeds[rank] if seeds else 0)
    outputs = [copied(pytree.tree_leaves(model(*args, **kwargs))) for args, kwargs in calls]
    dist.barrier(None if backend == "gloo" else dist.new_group(backend="gloo"))
    return outputs


def fork_rank(exchange, rank, request):
    if child := os.fork():
        return child
    try:
        try:
            reply = {"outputs": answer(rank, exchange / "store", **request)}
        except Exception:
            reply = {"error": traceback.format_exc()}
        torch.save(reply, exchange / f"reply{rank}")
    finally:
        os._exit(0)


def serve():
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        exchange = Path(line.strip())
        request = torch.load(exchange / "request", weights_only=False)
        for child in [fork_rank(exchange, rank, request) for rank in range(request["ranks"])]:
            os.waitpid(child, 0)
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    serve()
