"""Real architectures, judged by stock PyTorch, and programs that must reach ONNX Runtime and ExecuTorch."""

import pytest
import torch

import fixtures
from fixtures.pretrained import Listener
from tests.backends import executorch_runner, onnx_runner
from tests.judge import judge_fixture, judge_module, run_stock
from tests.passes.complex.spectral.models import CASES
from tests.programs import export, lower

ZOO = [name for name in fixtures.names("zoo") if name.startswith(("fnet", "mmaudio_mel", "unet_freeu", "wavtok"))]
ON_BACK_ENDS = [("mel", True), ("vocoder", True), ("mixer", False), ("rotary", False)]


def lowered(source, folder):
    lower(source, folder / "real.pt2", "complex", require=("real",))
    return folder / "real.pt2"


def case(name, dynamic, folder):
    """The eager model, its lowered file, and inputs for both."""
    make, shape, dims, other = CASES[name]
    model, inputs = make().eval(), [torch.randn(shape), torch.randn(other if dynamic else shape)]
    source = export(model, inputs[:1], folder / "source.pt2", dynamic=[dims] if dynamic else None)
    return model, lowered(source, folder), inputs


@pytest.mark.parametrize("name", ZOO)
def test_spectral_architectures_lower_and_match(name, tmp_path):
    judge_fixture(lowered(fixtures.path(name), tmp_path), name, atol=2e-5, rtol=2e-5)


def test_pretrained_whisper_encodes_a_chirp_as_before(tmp_path):
    source, seconds = fixtures.path("whisper"), torch.arange(480_000) / 16_000
    calls = [(((torch.sin(600 * seconds**2) / 4 + torch.randn(1, 480_000) / 50),), {})]
    # The encoder magnifies rounding, by an amount that depends on the CPU. So the original's own error is the measure.
    with torch.no_grad():
        exact = Listener("openai/whisper-tiny").eval().double()(calls[0][0][0].double())
    ours, original = ((run_stock(path, calls)[0][0] - exact).norm() for path in (lowered(source, tmp_path), source))
    assert ours < 2 * original < 1e-4 * exact.norm()


@pytest.mark.parametrize(("name", "dynamic"), ON_BACK_ENDS)
@pytest.mark.sweep
def test_back_ends_run_the_lowered_program(name, dynamic, tmp_path):
    model, path, inputs = case(name, dynamic, tmp_path)
    for run in (onnx_runner(path), executorch_runner(path)):
        for x in inputs:
            torch.testing.assert_close(run(x), [model(x).detach()], atol=2e-5, rtol=2e-5)


def test_back_ends_run_a_decomposed_stft_and_istft_with_a_hamming_window(tmp_path):
    def function(x):
        window = torch.hamming_window(4)
        return torch.istft(torch.stft(x, 4, 2, window=window, return_complex=True) * (1 + 1j), 4, 2, window=window)

    x = torch.randn(2, 20)
    path = lowered(export(function, [x], tmp_path / "source.pt2", decompose=True), tmp_path)
    for run in (onnx_runner(path), executorch_runner(path)):
        torch.testing.assert_close(run(x), [function(x)])


def test_back_ends_run_a_decomposed_inverse(tmp_path):
    def function(x):
        return torch.view_as_real(torch.linalg.inv(torch.view_as_complex(x)))

    x = torch.randn(3, 2, 2, 2) / 4 + torch.eye(2).flip(0).unsqueeze(-1)
    path = lowered(export(function, [x], tmp_path / "source.pt2", decompose=True), tmp_path)
    for run in (onnx_runner(path), executorch_runner(path)):
        torch.testing.assert_close(run(x), [function(x)])


@pytest.mark.parametrize("name", ["operator", "state_space", "separator", "beamformer"])
@pytest.mark.sweep
def test_other_kinds_of_model_reach_core_aten_and_keep_their_dynamic_sizes(name, tmp_path):
    model, path, inputs = case(name, True, tmp_path)
    lower(path, path, "decompose", require=("core-aten",))
    judge_module(path, model, *((x,) for x in inputs), atol=5e-5, rtol=2e-5)
