"""The forms that are chosen for speed give the values of eager PyTorch."""

import pytest
import torch
from torch.export import Dim

from tests.judge import judge_module
from tests.programs import export, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize(("form", "op"), [("convolution", "conv1d"), ("product", "linear")])
@pytest.mark.parametrize(
    "options",
    [
        dict(n_fft=64, hop_length=16),
        dict(n_fft=50, hop_length=7, win_length=40, center=False, normalized=True),
        dict(n_fft=32, hop_length=40, pad_mode="constant"),
    ],
)
def test_a_short_time_transform_in_each_form(form, op, options):
    def power(x):
        window = torch.hann_window(options.get("win_length", options["n_fft"]))
        spectrum = torch.stft(x, window=window, return_complex=True, **options)
        return spectrum.abs() ** 2, torch.view_as_real(spectrum)

    for shape, dynamic, used in [((300,), None, op), ((2, 300), [{0: Dim.DYNAMIC}], "conv1d")]:
        lower(export(power, (torch.randn(shape),), "in.pt2", dynamic=dynamic), "out.pt2", f"complex:stft={form}")
        judge_module("out.pt2", power, (torch.randn(shape),), atol=1e-3, rtol=1e-4)
        assert used in (ops := " ".join(ops_of("out.pt2"))) and "sqrt" not in ops


def filtered(x, re, im):
    spectrum = torch.fft.rfft2(x) * torch.complex(re, im).exp()
    return torch.fft.irfft2(spectrum + torch.fft.fft(spectrum.conj(), dim=0), s=x.shape)


def lower_around_transforms(device):
    args = [torch.randn(shape, device=device) for shape in [(6, 8), (6, 5), (6, 5)]]
    lower(export(filtered, args, "in.pt2"), "out.pt2", "complex:fft=keep")
    return args, torch.export.load("out.pt2")


def test_transforms_stay_native_and_all_around_them_is_real():
    args, program = lower_around_transforms("cpu")
    values = {node: node.meta.get("val") for node in program.graph.nodes}
    makers = {str(node.target) for node, x in values.items() if isinstance(x, torch.Tensor) and x.is_complex()}
    assert makers - {"aten.resolve_conj.default"} == {
        "aten.fft_rfft2.default",
        "aten.fft_fft.default",
        "aten.view_as_complex.default",
    }
    torch.testing.assert_close(program.module()(*args), filtered(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_it_compiles_on_cuda():
    args, program = lower_around_transforms("cuda")
    torch.testing.assert_close(torch.compile(program.module())(*args), filtered(*args), atol=1e-4, rtol=1e-4)
