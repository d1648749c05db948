"""Right results that are far from the original's: by rounding alone, or by other random numbers."""

import pytest
import torch
from torch import nn
from torch.fft import fft, ifft

import lowering
from tests.programs import Function, export, lower
from tests.tools.verification.models import program, with_op_after

X = torch.randn(4, 60, generator=torch.Generator().manual_seed(0))
ZEROS = {
    "round trip": (lambda x: ifft(fft(x)).imag, X),
    "scaled": (lambda x: ifft(fft(x)).imag * 1e9, X),
    "one number": (lambda x: (ifft(fft(x)).real - x).abs().max(), X),
    "sum": (lambda x: ifft(fft(x)).imag.sum(), X),
    "power": (lambda x: ((z := fft(x)) * z.conj()).imag, X),
    "spectrum of a constant": (lambda x: fft(x)[:, 1:], torch.ones(4, 60)),
    "double": (lambda x: ifft(fft(x)).imag, X.double()),
}


@pytest.mark.parametrize("name", ZEROS)
def test_rounding_noise_about_zero_agrees(name):
    original = program(*ZEROS[name])
    assert lowering.verify(original, lowering.lower(original, "complex:truncate_double=true"))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: ifft(fft(x)).imag, lambda x: ifft(fft(x)).imag + 3e-6),
        (lambda x: ifft(fft(x)).imag, lambda x: ifft(fft(x)).real * 1e-5),
        (lambda x: ifft(fft(x)).real * 1e-9, lambda x: ifft(fft(x)).real * 2e-9),
        (lambda x: torch.complex(x, x * 1e-9).square().imag, lambda x: x * 0),
        (lambda x: (x * 1e8).sin(), lambda x: (x * 1e8).cos()),  # chaotic, and not near zero
    ],
)
def test_a_wrong_small_or_chaotic_result_is_not_taken_for_noise(right, wrong):
    assert not lowering.verify(program(right, X), program(wrong, X))


class Autocast(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(60, 60, bias=False), nn.GELU())))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layers(x)
        return y.float() * 2


def test_a_cast_under_autocast_may_round_otherwise_but_not_be_wrong(tmp_path):
    source = export(Autocast(), [X], tmp_path / "a.pt2")
    (row,) = lower(source, tmp_path / "b.pt2", "cast:storage=float16", verify=True).verification.comparisons
    assert "+ rounding noise" in row.tolerance and lowering.verify(source, tmp_path / "b.pt2")
    assert not lowering.verify(
        source, with_op_after(lowering.load(tmp_path / "b.pt2"), "mul", "aten.mul.Tensor", other=1.05)
    )


def by_rows(x):
    return x.sin() + torch.rand(4, 60), x.cos()


def by_columns(x, first=1.0, second=1.0):
    return (x * first).sin() + torch.rand(60, 4).T, x.cos() * second


def test_nothing_can_be_told_of_numbers_drawn_in_another_order():
    with pytest.raises(lowering.CannotLower, match=r"nothing can be told of output 0.*the rest agrees \(output 1\)"):
        lowering.verify(program(by_rows, X), program(by_columns, X))


def test_what_does_not_depend_on_the_draws_is_still_judged():
    original = program(by_rows, X)
    result = lowering.verify(original, program(lambda x: by_columns(x, second=1.01), X))
    assert [row.name for row in result.failures] == ["output 1"]
    assert not lowering.verify(original, program(lambda x: by_columns(x, first=1.01), X))


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.sin(),
        lambda x: nn.functional.dropout(x, 0.4).sin(),
        lambda x: torch.native_dropout(x, 0.5, True)[0].cos(),
        lambda x: (x * torch.rand(60, 4).T)[:2],
    ],
)
def test_random_numbers_excuse_no_fault_that_can_be_told(wrong):
    assert not lowering.verify(program(lambda x: nn.functional.dropout(x, 0.5).sin(), X), program(wrong, X))


def test_a_folder_that_draws_in_another_order_tells_nothing(tmp_path):
    def noisy(function):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(60, 60), Function(function))

    lower(export(noisy(by_columns), [X], tmp_path / "b.pt2"), tmp_path / "stages", "offload:level=leaf")
    with pytest.raises(lowering.CannotLower, match="nothing can be told"):
        lowering.verify(program(noisy(by_rows), X), tmp_path / "stages")


class Quantizing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(60, 60) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = torch.fake_quantize_per_tensor_affine(layer(x), 0.02, 0, -128, 127)
        return x * 2


def test_a_cast_may_flip_steps_of_quantization_but_not_be_wrong(tmp_path):
    source = export(Quantizing(), [X], tmp_path / "a.pt2")
    result = lower(source, tmp_path / "b.pt2", "cast:storage=float16", verify=True).verification
    assert result.ok and result.comparisons[0].relative_error > result.error_bound
    wrong = with_op_after(lowering.load(tmp_path / "b.pt2"), "mul", "aten.mul.Tensor", other=1.05)
    assert not lowering.verify(source, wrong)
