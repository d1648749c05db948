"""The judge of `partition`: real gloo ranks. On a mesh of one axis they are stock PyTorch, without this project."""

import json
import tempfile
from math import prod
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from tests.judge import Rejected, server

_RANKS = Path(__file__).with_name("rank_process.py")


def run_ranks(folder, calls, *, imports=(), stock=None, seeds=None, backend="gloo"):
    """For each rank, the flat outputs of each call, a pair (args, kwargs). Buffers carry over between the calls."""
    sizes = [axis["size"] for axis in json.loads(Path(folder, "manifest.json").read_text())["mesh"]]
    stock = prod(sizes) in sizes if stock is None else stock
    request = dict(folder=Path(folder).absolute(), ranks=prod(sizes), calls=calls, imports=imports, stock=stock)
    with tempfile.TemporaryDirectory() as exchange:
        torch.save(request | {"seeds": seeds, "backend": backend}, Path(exchange, "request"))
        print(exchange, file=server(_RANKS).stdin, flush=True)
        assert server(_RANKS).stdout.readline(), "the server of ranks crashed"
        replies = [torch.load(Path(exchange, f"reply{rank}"), weights_only=False) for rank in range(prod(sizes))]
    if errors := [f"rank {rank}: {reply['error']}" for rank, reply in enumerate(replies) if "error" in reply]:
        raise Rejected("\n".join(errors))
    return [reply["outputs"] for reply in replies]


def judge_ranks(folder, calls, expected, *, imports=(), stock=None, **tolerances):
    """Assert that every rank gives `expected[i]`, of any nesting, for `calls[i]`."""
    assert calls
    for outputs in run_ranks(folder, calls, imports=imports, stock=stock):
        torch.testing.assert_close(outputs, [pytree.tree_leaves(result) for result in expected], **tolerances)


def judge_module(folder, module, *calls, **options):
    """Judge the ranks against an eager module. Each call is a tuple of args."""

    def copy(tree):
        return pytree.tree_map_only(torch.Tensor, torch.clone, tree)

    torch.manual_seed(0)
    with torch.no_grad():
        expected = [copy(module(*copy(args))) for args in calls]
    judge_ranks(folder, [(args, {}) for args in calls], expected, **options)
