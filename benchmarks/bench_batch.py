"""Many small models in one batch, against a run for each.

Thirty programs, each a few rotary attention layers of a width and length of its own, so that no traced rule
serves two of them, are lowered with `-p complex`: by a command for each, and by one command with one worker and
with two. All are whole processes. Only every third of the separate runs is made, and their time is tripled.
Their outputs must have the bytes of the batch's.
"""

import filecmp
from pathlib import Path

import torch

from benchmarks import measure

MODELS, LAYERS, EVERY = 30, 2, 3


class Rotary(torch.nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, 3 * width) for _ in range(LAYERS))
        self.register_buffer("table", torch.polar(torch.ones(length, width // 2), torch.randn(length, width // 2)))

    def rotate(self, x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * self.table).flatten(-2)

    def forward(self, x):
        for layer in self.layers:
            q, k, v = layer(x).chunk(3, -1)
            x = x + torch.nn.functional.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v)
        return x


def main():
    torch.manual_seed(0)
    with measure.scratch() as scratch:
        models, separate = Path(scratch, "models"), Path(scratch, "separate")
        models.mkdir()
        names = [f"model{number}.pt2" for number in range(MODELS)]
        for number, name in enumerate(names):
            width, length = 32 + 4 * number, 8 + number
            program = torch.export.export(Rotary(width, length), (torch.randn(1, length, width),))
            torch.export.save(program, models / name)
        run = (*measure.LOWER_MODEL, "run", "-p", "complex")
        sample = names[1::EVERY]
        costs = [measure.process(*run, models / name, "-o", separate / name) for name in sample]
        seconds = EVERY * sum(cost.seconds for cost in costs)
        cpu_seconds = EVERY * sum(cost.cpu_seconds for cost in costs)
        rows = [(f"{MODELS} runs", seconds, cpu_seconds, 1.0)]
        for workers in (1, 2):
            out = Path(scratch, f"batch{workers}")
            cost = measure.process(*run, models, "--out-dir", out, "-j", workers)
            assert filecmp.cmpfiles(separate, out, sample, shallow=False)[0] == sample
            rows.append((f"one batch, `-j {workers}`", cost.seconds, cost.cpu_seconds, seconds / cost.seconds))
    measure.print_table(["`-p complex`", "seconds", "CPU seconds", "times as fast"], rows)


if __name__ == "__main__":
    main()
