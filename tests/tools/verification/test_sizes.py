"""Second sizes move every size that a program derives from its inputs'."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import lowering
from tests.tools.verification.models import program

KERNEL = torch.linspace(-1, 1, 64).view(1, 1, 64)
FRAMES = {
    "stft": lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs(),
    "strided convolution": lambda x: functional.conv1d(x[None, None], KERNEL, stride=32),
    "two poolings": lambda x: functional.avg_pool1d(functional.avg_pool1d(x[None], 16), 50),
    "floor division": lambda x: x[: x.shape[0] // 1000],
    "window": lambda x: x[: torch.sym_min(x.shape[0], 15000)],
}


def mean_of_frames(frames, x, dim, count=None):
    def mean(x):
        found = frames(x)
        return found.sum(-1) / (count or found.shape[-1])

    return program(mean, x, dynamic=[{0: dim}])


@pytest.mark.parametrize("name", FRAMES)
def test_a_hard_coded_count_is_found(name):
    frames, x = FRAMES[name], torch.randn(16000)
    original = mean_of_frames(frames, x, Dim.AUTO)
    same = lowering.verify(original, original)
    assert same.ok and len(same.cases) == 3 and not same.notes
    assert not lowering.verify(original, mean_of_frames(frames, x, Dim.AUTO, frames(x).shape[-1]))


def test_the_sizes_stay_within_the_range_and_the_guards():
    def frames(x):
        return functional.avg_pool1d(x.view(-1, 7).sum(1)[None], 100)

    x, dim = torch.randn(7 * 450), Dim.DYNAMIC(max=7 * 460)
    result = lowering.verify(mean_of_frames(frames, x, dim), mean_of_frames(frames, x, dim, 4))
    size = int(result.failures[0].case.partition("=")[2])
    assert size % 7 == 0 and size < 7 * 400


def test_a_size_that_only_a_huge_input_would_move_is_noted():
    original = program(
        lambda x: (x[:, None] * x).sum(0) + x.shape[0] // 100_000, torch.randn(5), dynamic=[{0: Dim.AUTO}]
    )
    result = lowering.verify(original, original)
    assert len(result.cases) == 2 and "//100000" in result.notes[0]
