"""Try every pass under the installed PyTorch release: python -m tests.archive.releases.try_release

Programs are exported, lowered with `--verify`, and then loaded and run by that same release. Needs no test extras.
"""

import tempfile
from pathlib import Path

import torch

import lowering.runtime
from benchmarks import decoder
from tests.archive.archives import call
from tests.archive.releases.make import Model


class Spectral(torch.nn.Module):
    def forward(self, x):
        window = torch.hann_window(16)
        frames = torch.stft(x, 16, window=window, return_complex=True)
        return torch.istft(frames * frames.abs().sigmoid(), 16, window=window), torch.fft.rfft(x).exp().real


def small():
    shapes = {"x": {0: torch.export.Dim.DYNAMIC}, "shift": None}
    return torch.export.export(Model(), (torch.ones(3, 4),), {"shift": torch.ones(4)}, dynamic_shapes=shapes)


SHARD = "shard:mesh=tp2,plan=auto"
# How to export each program, and the runs to try, each with the positional inputs that it leaves.
TRIALS = {
    small: {"complex prune": 1, "decompose:to=core": 1, "offload:blocks=1": 1},
    lambda: torch.export.export(Spectral(), (torch.randn(2, 64) / 8,)): {"complex": 1, "complex decompose:to=core": 1},
    lambda: decoder.export_one_block(32, "quantized"): {
        "fold:bind=positions complex": 1,
        "qdq:mode=fold qdq:mode=restore": 2,
    },
    lambda: decoder.export_one_block(32, "plain"): {
        "cast:storage=bfloat16": 2,
        SHARD: 2,
        f"complex {SHARD} partition": 2,
    },
    lambda: decoder.export_one_block(32, "vision"): {"vision": 1},
}


def try_run(source, passes, kept):
    output = source.with_name("-".join(step.partition(":")[0] for step in passes))
    call("run", source, "-o", output, "--verify", *(word for step in passes for word in ("-p", step)), status=0)
    if passes[-1] == "partition":
        return [torch.export.load(part) for part in output.glob("*.pt2")]
    original = torch.export.load(source)
    args, kwargs = original.example_inputs
    if output.is_dir():
        lowered = lowering.runtime.load(output)
    else:
        call("diff", source, output)
        lowered = torch.export.load(output.rename(output.with_suffix(".pt2"))).module()
    tolerance = 0.1 if "cast" in passes[0] else 1e-4
    expected = original.module()(*args, **kwargs)
    torch.testing.assert_close(lowered(*args[:kept], **kwargs), expected, atol=tolerance, rtol=tolerance)


if __name__ == "__main__":
    for export, runs in TRIALS.items():
        with tempfile.TemporaryDirectory() as folder:
            torch.export.save(export(), source := Path(folder, "in.pt2"))
            for passes, kept in runs.items():
                try_run(source, passes.split(), kept)
                print(torch.__version__, passes, "ok", flush=True)
