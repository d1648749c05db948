"""Whole processes on 5,000 nodes, against `torch.export.load` then `save` with no rewrite at all."""

import sys
from pathlib import Path

from benchmarks import large
from benchmarks.measure import LOWER_MODEL, print_table, process, scratch

STOCK = (sys.executable, "-c", "import sys, torch; torch.export.save(torch.export.load(sys.argv[1]), sys.argv[2])")


def main():
    source = large.path(large.BLOCKS_OF_5000_NODES, 32)
    with scratch() as folder:
        copy, lowered = Path(folder, "copy.pt2"), Path(folder, "lowered.pt2")
        stock = process(*STOCK, source, copy)
        costs = {
            "stock load and save": stock,
            "`run -p complex`": process(*LOWER_MODEL, "run", source, "-o", lowered, "-p", "complex", repeat=3),
            "`run`, no pass": process(*LOWER_MODEL, "run", source, "-o", copy, repeat=5),
            "`inspect`": process(*LOWER_MODEL, "inspect", source, repeat=5),
            "`diff` with a copy": process(*LOWER_MODEL, "diff", source, copy, repeat=5),
            "`diff` with the lowered program": process(*LOWER_MODEL, "diff", source, lowered, status=1, repeat=5),
        }
    print_table(
        ["5,000 nodes, dynamic batch", "seconds", "CPU seconds", "peak MB", "times as fast as stock"],
        [(name, *cost, stock.seconds / cost.seconds) for name, cost in costs.items()],
    )


if __name__ == "__main__":
    main()
