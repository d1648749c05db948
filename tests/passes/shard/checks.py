"""Shard a program, and read what was decided."""

import json
import tempfile
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from lowering.driver import pipeline
from lowering.ir import bundle, storage
from lowering.passes import registry
from lowering.runtime.partition import interpret
from lowering.tools.verification.closeness import is_close
from tests.judge import run_stock
from tests.programs import lower

QUANTIZED = ("torch.ao.quantization.fx._decomposed",)


def spelt(mesh, plan, folder):
    """The pass as it is typed. A plan that is a dict goes into a file."""
    if isinstance(plan, dict):
        Path(folder, "plan.json").write_text(json.dumps(plan))
        plan = Path(folder, "plan.json")
    options = [f"{key}={value}" for key, value in (("mesh", mesh), ("plan", plan)) if value]
    return f"shard:{','.join(options)}".rstrip(":")


def shard(source, mesh=None, plan=None):
    """What the pass reports. Nothing is written."""
    with tempfile.TemporaryDirectory() as folder:
        return lower(source, Path(folder, "out.pt2"), spelt(mesh, plan, folder), dry_run=True).passes[0].changes


def partition(source, folder, mesh=None, plan=None, **options):
    """Write the ranks' programs, and return what `shard` reports."""
    return lower(source, folder, spelt(mesh, plan, folder.parent), "partition", **options).passes[0].changes


def simulate(program, args, mesh=None, plan=None):
    """The outputs of all ranks in this process, for sweeps that would be too slow on real ones, and the report."""
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), storage.load(program) if isinstance(program, Path) else program.copy()
        first, second = pipeline.apply(program, [registry.parse(spelt(mesh, plan, name)), registry.parse("partition")])
        bundle.write(second.changes.bundle, program, folder)
        result = interpret(folder, bundle.read_manifest(folder), pytree.tree_leaves(args), agree=is_close)
        return result.outputs, first.changes


def collectives(changes):
    return [row["op"] for row in changes.data["collectives"]]


def split_dims(changes, axis=-1):
    """The dim on which each split weight or input is split."""
    placed = changes.data["weights"] | changes.data["inputs"]
    return {name: axes[axis]["dim"] for name, axes in placed.items() if isinstance(axes[axis], dict)}


def token_calls(source, *shapes, words=128, imports=()):
    """Calls of a language model, and what stock PyTorch gives for them on one device."""
    calls = [((torch.randint(words, shape),), {}) for shape in shapes]
    return calls, run_stock(source, calls, imports)
