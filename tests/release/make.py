"""Pin a release: `python -m tests.release.make tests/release/stored/COMMIT`, with that commit installed.

A folder is written once and never again, since it stands for the files that users hold.
"""

import json
import re
import sys
from pathlib import Path
from shutil import copytree
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

import lowering
from tests import forked
from tests.release import models, surface

RECIPE = """version = 1
verify = true
require = ["real"]

[[passes]]
name = "complex"

[[passes]]
name = "cast"
storage = "float16"

[[passes]]
name = "prune"
"""
PLAN = """version = 1
mesh = "tp2"

"layers.*.up" = "colwise"
"layers.*.down.weight" = ["", "tp"]
"""
RUNS = [
    "grid 1x2x4 --merge 2 -o grid.safetensors",
    "run stack.pt2 -o real.pt2 -p complex",
    "run stack.pt2 -o lowered.pt2 --recipe recipe.toml",
    "run real.pt2 -o sharded.pt2 -p shard:plan=plan.toml",
    "run sharded.pt2 -o ranks -p partition",
    "run real.pt2 -o stages -p offload",
    "run quantized.pt2 -o annotated.pt2 -p qdq",
    "run quantized.pt2 -o folded.pt2 -p qdq:mode=fold",
    "run tower.pt2 -o bound.pt2 -p vision",
]


def export(module, args, path):
    program = torch.export.export(module.eval(), args)
    for node in program.graph.nodes:
        if trace := node.meta.get("stack_trace"):  # keep this machine's folders out of the files
            node.meta["stack_trace"] = re.sub(r'File "[^"]*/', 'File "', trace)
    torch.export.save(program, path)


def main(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    x, pixels, grid = torch.randn(3, 4), torch.randn(8, 4), torch.tensor([[1, 2, 4]])
    positions = lowering.grid_tensors(grid, merge=2)["position_ids"]
    stack, quantized, tower = models.Stack(), models.Quantized(), models.Tower()
    export(stack, (x,), folder / "stack.pt2")
    export(quantized, (x,), folder / "quantized.pt2")
    export(tower, (pixels, grid, positions), folder / "tower.pt2")
    stack.calls.zero_()
    with torch.no_grad():
        eager = dict(first=stack(x), second=stack(x), quantized=quantized(x), tower=tower(pixels, grid, positions))
    save_file(eager | dict(x=x, pixels=pixels), folder / "eager.safetensors")
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "plan.toml").write_text(PLAN)
    for line in RUNS:
        forked.command(*line.split(), cwd=folder)
    with TemporaryDirectory() as scratch:
        copytree(folder, scratch, dirs_exist_ok=True)
        answers = {name: surface.answer(name, scratch) for name in surface.COMMANDS}
    commands = sorted({line.split()[0] for line in surface.COMMANDS.values()})
    pinned = {
        "python": surface.parameters(),
        "flags": {command: surface.flags(command) for command in commands},
        "passes": surface.pass_options(),
        "json": answers,
    }
    (folder / "surface.json").write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
