"""A model that fits on no one machine: planning, attaching a checkpoint, and the memory that a rank then takes."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import llama, measure

# The weights that stock PyTorch loaded, and what the resident size then gains at its peak during a call.
_RANK = """
import re, sys, torch, torch.distributed as dist
def resident(key):
    return int(re.search(rf"{key}:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
dist.init_process_group("gloo")
model = torch.export.load(f"{sys.argv[1]}/rank{dist.get_rank()}.pt2").module()
weights = sum(x.untyped_storage().nbytes() for x in model.state_dict().values())
open("/proc/self/clear_refs", "w").write("5")
before = resident("VmRSS")
with torch.no_grad():
    model(torch.zeros(1, int(sys.argv[2]), dtype=torch.long))
if dist.get_rank() == 0:
    print(weights, resident("VmHWM") - before)
dist.destroy_process_group()
"""


def run(name, output, *passes):
    """The cost, and the details of `shard`."""
    report, steps = output.with_name("report.json"), (f"-p{step}" for step in passes)
    cost = measure.process(*measure.LOWER_MODEL, "run", llama.path(name), "-o", output, *steps, "--report", report)
    return cost, next(
        entry["details"] for entry in json.loads(report.read_text())["passes"] if entry["name"] == "shard"
    )


def plan(scratch):
    rows, shapes = [], llama.shapes_of("llama-3-70b").values()
    for ranks in (8, 64):
        cost, details = run("llama-3-70b", scratch / "plan.pt2", f"shard:mesh=tp{ranks},plan=auto")
        least = sum(2 * math.prod(shape) // (ranks if len(shape) > 1 else 1) for shape in shapes)
        rows.append(
            (ranks, cost.seconds, round(cost.peak_mb), max(details["weight_bytes_per_rank"]) / 1e9, least / 1e9)
        )
    measure.print_table(["Llama-3-70B, ranks", "seconds", "peak MB", "GB a rank", "with every matrix split"], rows)


def split(name, scratch):
    step, size = llama.attach(name, scratch)
    return size, *run(name, scratch / "ranks", step, "shard:mesh=tp2,plan=auto", "partition")


def attach(scratch):
    size, cost, _ = split("llama-8gb", scratch)
    measure.print_table(["checkpoint, GB", "seconds", "peak MB"], [(size / 1e9, cost.seconds, round(cost.peak_mb))])


def predict(scratch):
    memory = split("llama-1gb", scratch)[2]["memory"]
    (scratch / "rank.py").write_text(_RANK)
    line = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", scratch / "rank.py"]
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that what is freed leaves the resident size
    told = subprocess.run([*line, scratch / "ranks", str(llama.LENGTH)], env=env, capture_output=True, check=True)
    weights, rest = map(int, told.stdout.split()[-2:])
    rows = [("weights", memory["weights"], weights), ("activations", memory["activations"], rest)]
    rows.append(("in all", memory["total"], weights + rest))
    measure.print_table(
        ["a rank of 2", "predicted MB", "measured MB", "ratio"],
        [(kind, round(ours / 1e6), round(found / 1e6), ours / found) for kind, ours, found in rows],
    )


if __name__ == "__main__":
    for part in (plan, attach, predict):
        with measure.scratch() as folder:
            part(Path(folder))
        print()
