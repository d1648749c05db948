"""Time and memory on gigabytes of weights. Needs 17 GB of disk, which it gives back."""

import os
from pathlib import Path

from benchmarks import large
from benchmarks.measure import LOWER_MODEL, print_table, process, scratch

WIDTH, BLOCKS_PER_GB = 2048, 5
COPY = ("sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"')


def fresh(output, *command):
    """No run pays for freeing the blocks of the run before."""
    cost = process(*command, output)
    output.unlink()
    os.sync()
    return cost


def rows(gigabytes, rounds):
    with scratch() as folder:
        source, output = Path(folder, "in.pt2"), Path(folder, "out.pt2")
        large.write(source, gigabytes * BLOCKS_PER_GB, WIDTH)
        commands = {"`cp` and `sync`": (*COPY, source)}
        commands |= {f"`-p {name}`": (*LOWER_MODEL, "run", source, "-p", name, "-o") for name in ("prune", "complex")}
        turns = [[fresh(output, *command) for command in commands.values()] for _ in range(rounds)]
        costs, size = list(map(min, zip(*turns, strict=True))), source.stat().st_size / 1e9
    return [(size, name, *cost, cost.seconds / costs[0].seconds) for name, cost in zip(commands, costs, strict=True)]


if __name__ == "__main__":
    columns = ["GB", "work", "seconds", "CPU seconds", "peak MB", "time against `cp`"]
    print_table(columns, rows(2, rounds=3) + rows(8, rounds=1))
