"""`rfft` before and after `-p complex`, in CPU time on one thread: in ONNX Runtime, and in eager PyTorch."""

import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.measure import interleaved, print_table, scratch
from tests.backends import onnx_runner
from tests.programs import export, lower

SIZES = [(400, 3000), (1024, 512), (4096, 64), (65_536, 8), (65_537, 8)]  # length and batch; the last is a prime
COLUMNS = [
    "n × batch",
    "ORT ms",
    "lowered ms",
    "speed-up",
    "ORT error",
    "lowered error",
    "eager slow-down",
    "tables MB",
]


def rfft(x):
    return torch.view_as_real(torch.fft.rfft(x))


def measure(n, batch, folder):
    x = torch.randn(batch, n)
    source, real = export(rfft, [x], folder / "source.pt2"), folder / "real.pt2"
    lower(source, real, "complex")
    runs, exact = [partial(onnx_runner(path), x) for path in (source, real)], rfft(x.double())
    errors = [f"{float((run()[0] - exact).norm() / exact.norm()):.1e}" for run in runs]
    timed = partial(interleaved, rounds=20 if n % 2 == 0 else 3, clock=time.thread_time)
    before, after = timed(*runs)
    native, eager = timed(*(partial(torch.export.load(path).module(), x) for path in (source, real)))
    tables = (real.stat().st_size - source.stat().st_size) / 1e6
    return f"{n:,} × {batch:,}", before * 1e3, after * 1e3, before / after, *errors, eager / native, tables


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with scratch() as folder:
        print_table(COLUMNS, [measure(n, batch, Path(folder)) for n, batch in SIZES])
