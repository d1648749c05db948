"""What `cast` and `weights` cost on a 2 GB file, and what `cast` saves and loses on pretrained SmolLM2-135M.

The first table is of whole processes, beside a plain copy. In the second, the error is that of the logits of one
sentence, relative to the original's, and the time is that of a call in this project's interpreter.
"""

from pathlib import Path

import fixtures
from benchmarks import large, measure

BLOCKS, WIDTH = 42, 1024
CASTS = ("cast", "cast:scale=none", "cast:storage=float8_e5m2", "cast:storage=bfloat16")


def on_a_large_file(scratch):
    source, out = large.path(BLOCKS, WIDTH), scratch / "out"
    commands = {
        "`run`, with no pass": ("run", source, "-o", out),
        "`run -p cast`": ("run", source, "-o", out, "-p", "cast"),
        "`run -p cast:storage=bfloat16`": ("run", source, "-o", out, "-p", "cast:storage=bfloat16"),
        "`run -p cast:storage=int4`": ("run", source, "-o", out, "-p", "cast:storage=int4"),
        "`weights`": ("weights", source, "-o", out),
    }
    rows = []
    for label, command in commands.items():
        cost = measure.process(*measure.LOWER_MODEL, *command)
        rows.append((label, cost.seconds, cost.cpu_seconds, round(cost.peak_mb), round(out.stat().st_size / 1e6)))
        out.unlink()
    measure.print_table(
        [f"{source.stat().st_size / 1e9:.2f} GB", "seconds", "CPU seconds", "peak MB", "MB written"], rows
    )


def on_smollm2(scratch):
    import torch
    import transformers

    from fixtures.pretrained import TEXT
    from lowering.bridge.interpreter import Interpreter
    from lowering.ir import storage

    source = fixtures.path("smollm2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    paths = {"none": source}
    for number, step in enumerate(CASTS):
        paths[f"`{step}`"] = path = scratch / f"{number}.pt2"
        measure.process(*measure.LOWER_MODEL, "run", source, "-o", path, "-p", step)
    programs = map(storage.load, paths.values())
    calls = [lambda program=program: Interpreter().run(program, [ids]).outputs[0] for program in programs]
    with torch.no_grad():
        logits, seconds = [call() for call in calls], measure.interleaved(*calls, rounds=2)
    rows = [
        (
            label,
            f"{path.stat().st_size / source.stat().st_size:.0%}",
            float((found - logits[0]).norm() / logits[0].norm()),
            time / seconds[0],
        )
        for (label, path), found, time in zip(paths.items(), logits, seconds, strict=True)
    ]
    measure.print_table([f"SmolLM2, {ids.numel()} tokens", "file size", "logit error", "times as slow"], rows)


def main():
    with measure.scratch() as scratch:
        on_a_large_file(Path(scratch))
        print()
        on_smollm2(Path(scratch))


if __name__ == "__main__":
    main()
