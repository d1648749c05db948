"""The schedule of copies to an accelerator, on the CPU with copies as early and as late as their marks allow."""

import pytest
import torch
from torch import nn

import lowering.runtime
from lowering.bridge.interpreter import RunError
from lowering.runtime.feeding import Link
from tests.programs import export, lower


class Simulated(Link):
    """A copy that is late waits until a mark forces it. It reads its source only then, as a device would."""

    def __init__(self, is_late):
        self.is_late, self.queue, self.done, self.pinned, self.allocated = is_late, [], 0, 0, []

    def pin(self, size):
        self.pinned += size
        return torch.full((size,), 255, dtype=torch.uint8)

    def allocate(self, size):
        self.allocated.append(size)
        return torch.full((size,), 255, dtype=torch.uint8)

    def mark_kernels(self):
        return None

    def copy(self, target, source, after):
        self.queue.append((target, source))
        if not self.is_late:
            self.wait(len(self.queue))
        return len(self.queue)

    def wait(self, until):
        with torch.inference_mode():
            for target, source in self.queue[self.done : until]:
                target.copy_(source)
        self.done = max(self.done, until)

    hold_kernels = wait


class Tower(nn.Module):
    """Its stages differ in size. One keeps state, one reads a weight by strides, and one returns a view of one."""

    def __init__(self, inners):
        super().__init__()
        self.table = nn.Embedding(10, 16)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, n), nn.Tanh(), nn.Linear(n, 16)) for n in inners)
        self.register_buffer("total", torch.zeros(16))

    def forward(self, ids):
        x, view = self.table(ids), self.table.weight[2:4].t()
        for layer in self.layers:
            x = layer(x) + layer[2].bias.as_strided((16,), (1,), 0)
        return x + self.total.add_(x.sum(0)), view


def load(folder, inners, **options):
    model = Tower(inners).eval().requires_grad_(False)
    lower(export(model, (torch.arange(3),), folder / "a.pt2"), folder / "stages", "offload")
    return model, lowering.runtime.load(folder / "stages", **options)


def check_calls(model, staged):
    calls = [torch.randint(10, (3,)) for _ in range(4)]
    found = [staged(ids) for ids in calls]
    torch.testing.assert_close(found, [model(ids) for ids in calls], check_device=False)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("budget", [0, 90_000, 10**9])
@pytest.mark.parametrize("inners", [(64, 256, 8, 128, 200), (256, 8, 8, 256, 32, 256)])
def test_no_stage_reads_memory_that_a_copy_has_not_filled_or_has_filled_again(is_late, budget, inners, tmp_path):
    model, staged = load(tmp_path, inners)
    staged._feed_through(link := Simulated(is_late), budget)
    check_calls(model, staged)
    staged._feeder._coming[1].result()
    sizes = staged._feeder._sizes
    assert len(link.queue) == 4 * len(sizes) + 1  # the first stage of the next call is on its way
    assert link.allocated[0] <= sum(sorted(sizes)[-2:]) and len(link.allocated) == 1
    assert link.pinned <= max(min(budget, sum(sizes)), 2 * max(sizes))


def test_a_call_that_fails_half_way_leaves_the_next_one_right(tmp_path):
    model, staged = load(tmp_path, (64, 256, 8))
    staged._feed_through(Simulated(is_late=True), 0)
    with pytest.raises(RunError):
        staged(torch.tensor([0, 1, 99]))
    check_calls(model, staged)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("budget", [0, 90_000, 10**9])
def test_on_cuda(budget, tmp_path):
    check_calls(*load(tmp_path, (64, 256, 8, 128, 200), device="cuda", pinned_bytes=budget))
