"""`reduce` on 2,000 nodes, with ONNX Runtime as the judge: the tries and the time."""

import json
import subprocess
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.measure import LOWER_MODEL, print_table, scratch

BLOCKS = 400  # of 5 nodes
# No real failure of two ops is at hand, so this makes ONNX's converter refuse a program that has both.
PLANTED = """
import sys

if "lowering.targets.backends.child" in sys.modules:
    from lowering.targets.backends import onnx

    def convert(program, conversion, convert=onnx.convert):
        convert(program, conversion)
        if {"aten.erf.default", "aten.atan.default"} <= set(conversion.ops):
            raise RuntimeError("these two do not go together")

    onnx.convert = convert
"""


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm, self.up, self.down, self.activation = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(self.norm(x))))


def row(title, planted, folder):
    model = nn.Sequential(*(Block(planted.get(at, torch.relu)) for at in range(BLOCKS)))
    torch.export.save(torch.export.export(model, (torch.randn(8, 8),)), folder / "in.pt2")
    words = "reduce", "in.pt2", "-o", "small.pt2", "--target", "onnx", "--import", "planted.py", "--json"
    start = time.perf_counter()
    report = json.loads(subprocess.run([*LOWER_MODEL, *words], cwd=folder, capture_output=True, check=True).stdout)
    seconds = time.perf_counter() - start
    return title, report["input"]["nodes"], report["output"]["nodes"], report["tries"], seconds


if __name__ == "__main__":
    with scratch() as name:
        Path(name, "planted.py").write_text(PLANTED)
        cases = {
            "One op that ONNX lacks": {250: torch.linalg.inv},
            "Two ops, far apart": {40: torch.erf, 250: torch.atan},
        }
        columns = ["failure", "nodes", "nodes left", "tries", "seconds"]
        print_table(columns, (row(title, planted, Path(name)) for title, planted in cases.items()))
