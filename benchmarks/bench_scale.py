"""Every pass and `diff` on ten times the nodes. `python -m benchmarks.bench_scale NAME...` runs some of them."""

import sys
from pathlib import Path

from benchmarks import large
from benchmarks.measure import LOWER_MODEL, print_table, process, scratch

ROUNDS = 2
SHARD = "shard:mesh=tp2,plan=auto"
# The kind of program that gives each pass work in every block, and the passes to run.
WORK = {
    "prune": ("plain", ["prune"]),
    "complex": ("plain", ["complex"]),
    "fold": ("plain", ["fold:bind=positions"]),
    "vision": ("vision", ["vision"]),
    "qdq": ("quantized", ["qdq:mode=fold"]),
    "cast": ("plain", ["cast:storage=float8_e4m3fn"]),
    "decompose": ("plain", ["decompose:to=core"]),
    "shard": ("plain", [SHARD]),
    "partition": ("plain", [SHARD, "partition"]),
    "offload": ("plain", ["offload:blocks=4"]),
    "diff": ("plain", []),
}


def cost(name, blocks):
    kind, passes = WORK[name]
    source = large.path(blocks, 32, kind)
    if name == "diff":
        return process(*LOWER_MODEL, "diff", source, large.path(blocks, 32, "quantized"), status=1)
    with scratch() as folder:
        flags = [word for step in passes for word in ("-p", step)]
        return process(*LOWER_MODEL, "run", source, "-o", Path(folder, "out"), *flags)


def rows(names):
    for name in names:
        turns = [[cost(name, large.BLOCKS_OF_5000_NODES * times) for times in (1, 10)] for _ in range(ROUNDS)]
        small, big = map(min, zip(*turns, strict=True))
        times = small.cpu_seconds, big.cpu_seconds, big.cpu_seconds / small.cpu_seconds
        yield f"`{name}`", *times, small.peak_mb, big.peak_mb, big.peak_mb / small.peak_mb


if __name__ == "__main__":
    columns = ["work", "CPU seconds, 5,000 nodes", "50,000", "ratio", "peak MB, 5,000 nodes", "50,000", "ratio"]
    print_table(columns, rows(sys.argv[1:] or WORK))
