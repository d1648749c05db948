"""The judge of every pass: stock PyTorch, in a process that has never imported this project."""

import atexit
import pickle
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import fixtures

_STOCK = Path(__file__).with_name("stock_process.py")


class Rejected(AssertionError):
    """Stock PyTorch could not load or run the file, or its recorded types are not the real ones."""


@cache
def server(script):
    """A process that serves all the tests, and sees nothing of this folder."""
    process = subprocess.Popen([sys.executable, "-I", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def run_stock(path, calls, imports=()):
    """Load `path` with `torch.export.load`, and return the flat outputs of `.module()` for each (args, kwargs).

    Each node's recorded shape and dtype are checked against the value that really flows. The process
    imports `imports` first, for custom ops. The calls share one module, so buffers carry over.
    """
    with tempfile.NamedTemporaryFile() as exchange:
        torch.save(
            {"path": str(Path(path).absolute()), "calls": calls, "imports": imports},
            exchange.name,
            pickle_module=pickle,
        )
        print(exchange.name, file=server(_STOCK).stdin, flush=True)
        if not server(_STOCK).stdout.readline():
            server.cache_clear()
            raise Rejected("stock PyTorch crashed")
        answer = torch.load(exchange.name, weights_only=False)
    if "error" in answer:
        raise Rejected(answer["error"])
    return answer["outputs"]


def as_pairs(tree):
    """Complex tensors as the `complex` pass takes and gives them."""

    def convert(x):
        return torch.view_as_real(x.resolve_conj()).clone() if x.is_complex() else x

    return pytree.tree_map_only(torch.Tensor, convert, tree)


def judge(path, calls, expected, *, imports=(), **tolerances):
    """Assert that the file gives `expected[i]`, of any nesting, for `calls[i]`, a pair (args, kwargs)."""
    assert calls
    for outputs, wanted in zip(run_stock(path, calls, imports), expected, strict=True):
        torch.testing.assert_close(outputs, pytree.tree_leaves(wanted), **tolerances)


def judge_module(path, module, *calls, convert=lambda tree: tree, **options):
    """Judge a file against an eager module. Each call is a tuple of args; `convert` adapts inputs and outputs."""

    def copy(tree):
        return pytree.tree_map_only(torch.Tensor, torch.clone, tree)

    with torch.no_grad():
        expected = [convert(copy(module(*copy(args)))) for args in calls]
    judge(path, [(convert(copy(args)), {}) for args in calls], expected, **options)


def judge_fixture(path, name, *, convert=lambda tree: tree, **options):
    """Judge a file against the eager model of a `zoo` fixture, on the sample and on other inputs."""
    references = fixtures.references(name)
    calls = [convert((reference["args"], reference["kwargs"])) for reference in references]
    judge(path, calls, [convert(reference["outputs"]) for reference in references], **options)
