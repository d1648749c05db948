"""On a CUDA device: `offload` against diffusers' group offloading, and `complex` under torch.compile."""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import lowering
from benchmarks import measure

WIDTH, BLOCKS, TOKENS = 4096, 12, 2048


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        block = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(BLOCKS))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


class Filter(nn.Module):
    def forward(self, x, size, angle):
        spectrum = torch.fft.rfft(x) * torch.polar(size, angle)
        return torch.fft.irfft(spectrum / (1 + spectrum.abs()) + spectrum.conj() * spectrum * 1e-3)


def waiting(call, *args):
    return lambda: (call(*args), torch.cuda.synchronize())


def held_during(make, x):
    """The callable, and the most device memory that it adds."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call = waiting(make(), x)
    call(), call()
    return call, (torch.cuda.max_memory_allocated() - before) / 1e6


def offload(scratch):
    from diffusers.hooks import apply_group_offloading

    model, x = Stack().bfloat16().eval(), torch.randn(TOKENS, WIDTH).bfloat16()
    torch.export.save(torch.export.export(model, (x,)), scratch / "a.pt2")
    measure.process(*measure.LOWER_MODEL, "run", scratch / "a.pt2", "-o", scratch / "stages", "-p", "offload")

    def with_diffusers():
        theirs = copy.deepcopy(model)
        apply_group_offloading(theirs, torch.device("cuda"), num_blocks_per_group=1, use_stream=True)
        return theirs

    ways = {
        "computing alone": lambda: copy.deepcopy(model).cuda(),
        "diffusers, with a stream": with_diffusers,
        "`offload`": lambda: lowering.runtime.load(scratch / "stages", device="cuda"),
    }
    calls, peaks = zip(*(held_during(make, x.cuda()) for make in ways.values()), strict=True)
    host = torch.empty(sum(weight.nbytes for weight in model.parameters()), dtype=torch.uint8, pin_memory=True)
    copying, *times = measure.interleaved(waiting(torch.empty_like(host, device="cuda").copy_, host), *calls)
    rows = [("copying alone", copying * 1e3, ""), *zip(ways, (time * 1e3 for time in times), peaks, strict=True)]
    measure.print_table(["a call", "ms", "device MB"], rows)


def compiled():
    args = torch.randn(512, 8192).cuda(), torch.rand(512, 4097).cuda(), torch.randn(512, 4097).cuda()
    program = torch.export.export(Filter(), args)
    lowered = {f"`{step}`": lowering.lower(program, step) for step in ("complex", "complex:fft=keep")}
    programs = {"as exported": program} | lowered
    times = measure.interleaved(*(waiting(torch.compile(one.module()), *args) for one in programs.values()))
    rows = [(label, time * 1e3, times[0] / time) for label, time in zip(programs, times, strict=True)]
    measure.print_table(["under torch.compile", "ms", "times as fast"], rows)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Not measured: there is no CUDA device.")
        sys.exit()
    with torch.no_grad(), measure.scratch() as folder:
        offload(Path(folder))
        print()
        compiled()
