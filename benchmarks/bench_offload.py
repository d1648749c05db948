"""Peak memory and time of pretrained SmolLM2-135M, whole in stock PyTorch and in stages.

Each row is a process that imports torch, loads the program and calls it a few times on 128 tokens. Memory is its peak
resident size, mapped weights included, less that of a process that only imports torch. The time of a call is the
least, with the files in the system's cache: a disk adds its reading time, less what reading ahead hides.
"""

import json
import sys
from pathlib import Path

import fixtures
from benchmarks import measure

_SCRIPT = """
import json, sys, time, torch
start = time.perf_counter()
if sys.argv[1].endswith(".pt2"):
    model = torch.export.load(sys.argv[1]).module()
else:
    import lowering.runtime
    model = lowering.runtime.load(sys.argv[1])
loading, calls = time.perf_counter() - start, []
with torch.no_grad():
    for _ in range(3):
        start = time.perf_counter()
        digest = model(torch.arange(128)[None] * 37)[0, -1, ::500].tolist()
        calls.append(time.perf_counter() - start)
with open(sys.argv[2], "w") as file:
    json.dump([loading, min(calls), digest], file)
"""
PIPELINES = (("offload:blocks=4",), ("offload:level=leaf",), ("cast", "offload:blocks=4"))


def main():
    source = fixtures.path("smollm2")
    floor = measure.process(sys.executable, "-c", "import torch").peak_mb
    with measure.scratch() as scratch:
        answer, folder = Path(scratch, "answer.json"), Path(scratch, "stages")

        def run(path):
            peak = measure.process(sys.executable, "-c", _SCRIPT, path, answer).peak_mb
            return peak - floor, *json.loads(answer.read_text())

        whole, loading, call, expected = run(source)
        rows = [("whole, in stock PyTorch", round(whole), "100%", loading, call, 1.0)]
        for steps in PIPELINES:
            measure.process(*measure.LOWER_MODEL, "run", source, "-o", folder, *(f"-p{step}" for step in steps))
            peak, loading, seconds, digest = run(folder)
            assert digest == expected or "cast" in steps
            label = f"`{' '.join(f'-p {step}' for step in steps)}`"
            rows.append((label, round(peak), f"{peak / whole:.0%}", loading, seconds, seconds / call))
    measure.print_table(["SmolLM2", "peak MB", "share", "seconds to load", "seconds a call", "times as slow"], rows)


if __name__ == "__main__":
    main()
