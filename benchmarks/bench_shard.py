"""How `shard` grows with the number of nodes, and the memory of `partition` with the number of layers.

The programs are decoders from `large.py`. Completion is timed in this process, without reading or writing the
file, as the least CPU time of three runs. Peak memory is that of a whole command that writes two ranks; the same graph
with tiny weights shows how much of it the graph takes.
"""

import gc
import time
from pathlib import Path

from benchmarks import large, measure
from lowering.ir import storage
from lowering.passes import registry

NODES_IN_BLOCK, NARROW, WIDE, ROUNDS = 49, 64, 1024, 3
PLAN = "shard:mesh=dp2+tp2,plan=auto"


def completion():
    gc.set_threshold(50_000, 20, 100)  # as the command does
    rows = []
    for nodes in (2_000, 6_000, 20_000):
        blocks = nodes // NODES_IN_BLOCK + 1
        program, seconds = storage.load(large.path(blocks, NARROW)), []
        for _ in range(ROUNDS):
            copy, start = program.copy(), time.process_time()
            changes = registry.parse(PLAN).apply(copy)
            seconds.append(time.process_time() - start)
        assert changes.counts["split_weights"] >= 7 * blocks
        rows.append((len(program.graph), min(seconds), min(seconds) / len(program.graph) * 1e6))
    measure.print_table([f"`-p {PLAN}`, nodes", "CPU seconds", "µs a node"], rows)


def partition(source):
    with measure.scratch() as scratch:
        passes = ("-p", "shard:mesh=tp2,plan=auto", "-p", "partition")
        return measure.process(*measure.LOWER_MODEL, "run", source, "-o", Path(scratch, "ranks"), *passes)


def memory():
    rows = []
    for blocks in (2, 8, 24):
        source = large.path(blocks, WIDE)
        cost, graph = partition(source), partition(large.path(blocks, NARROW))
        rows.append((blocks, round(source.stat().st_size / 1e6), cost.cpu_seconds, cost.peak_mb, graph.peak_mb))
        source.unlink()
    columns = ["`-p shard -p partition`, layers", "file, MB", "CPU seconds", "peak MB", "peak MB with tiny weights"]
    measure.print_table(columns, rows)


def main():
    completion()
    print()
    memory()


if __name__ == "__main__":
    main()
