"""Measure whole processes and functions, and print Markdown tables."""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

LOWER_MODEL = (sys.executable, "-m", "lower_model_cli")
# A child's peak memory starts from its parent's, so a small process stands between.
_METER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def process(*command, status=0, repeat=1):
    """The cost of the quickest of `repeat` runs of a command."""
    costs = []
    for _ in range(repeat):
        meter = subprocess.run([sys.executable, "-S", "-c", _METER, *map(str, command)], capture_output=True, text=True)
        code, seconds, cpu_seconds, peak = meter.stdout.split()
        if int(code) != status:
            raise RuntimeError(f"{command} ended with status {code}:\n{meter.stderr}")
        costs.append(Cost(float(seconds), float(cpu_seconds), int(peak) * 1024 / 1e6))
    return min(costs)


def interleaved(*functions, rounds=20, clock=time.perf_counter):
    """The least seconds that each function takes. They take turns, so that noise falls on all alike."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for position, function in enumerate(functions):
            start = clock()
            function()
            best[position] = min(best[position], clock() - start)
    return best


def scratch():
    """A temporary folder on the checkout's disk, since /tmp may be memory."""
    parent = Path(__file__).parent.parent / "build"
    parent.mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(dir=parent)


def print_table(columns, rows):
    for row in itertools.chain([columns, ["---"] * len(columns)], rows):
        print(
            "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
