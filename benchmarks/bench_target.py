"""`run --target` to a .pt2: against stock load and save, on ten times the nodes, and on 2 GB of weights.

`python -m benchmarks.bench_target NAME...` measures some of the targets.
"""

import sys
from pathlib import Path

from benchmarks import large
from benchmarks.bench_speed import STOCK
from benchmarks.bench_weights import BLOCKS_PER_GB, WIDTH, fresh
from benchmarks.measure import LOWER_MODEL, print_table, process, scratch

TARGETS = ("onnx", "executorch", "litert", "openvino", "coreml")


def command(source, target):
    """All but the output, which comes last."""
    return *LOWER_MODEL, "run", source, "--target", target, "-o"


def print_speed(targets, output):
    small, big = (large.path(large.BLOCKS_OF_5000_NODES * times, 32) for times in (1, 10))
    stock = process(*STOCK, small, output)
    costs = {target: process(*command(small, target), output, repeat=2) for target in targets}
    rows = {"stock load and save": stock} | {f"`--target {target}`": cost for target, cost in costs.items()}
    print_table(
        ["5,000 nodes, dynamic batch", "seconds", "CPU seconds", "peak MB", "times as fast as stock"],
        [(name, *cost, stock.seconds / cost.seconds) for name, cost in rows.items()],
    )
    print()
    print_table(
        ["50,000 nodes", "CPU seconds", "against 5,000", "peak MB", "against 5,000"],
        (growth_row(target, cost, process(*command(big, target), output)) for target, cost in costs.items()),
    )


def growth_row(target, small, big):
    times = big.cpu_seconds, big.cpu_seconds / small.cpu_seconds
    return f"`--target {target}`", *times, big.peak_mb, big.peak_mb / small.peak_mb


def print_memory(targets, output):
    source = output.with_name("heavy.pt2")
    large.write(source, 2 * BLOCKS_PER_GB, WIDTH)
    print_table(
        [f"a {source.stat().st_size / 1e9:.2f} GB file", "seconds", "CPU seconds", "peak MB"],
        ((f"`--target {target}`", *fresh(output, *command(source, target))) for target in targets),
    )


if __name__ == "__main__":
    with scratch() as folder:
        print_speed(sys.argv[1:] or TARGETS, Path(folder, "out.pt2"))
        print()
        print_memory(sys.argv[1:] or TARGETS, Path(folder, "out.pt2"))
