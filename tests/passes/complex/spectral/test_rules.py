"""Each op with its options, many to a program, judged by stock PyTorch against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch import fft, linalg
from torch.export import Dim

from lowering.driver import requirements
from lowering.errors import CannotLower
from lowering.ir import storage
from tests.judge import as_pairs, judge_module
from tests.programs import Function, export, lower

crandn = partial(torch.randn, dtype=torch.complex64)


@pytest.fixture
def check(tmp_path):
    def lower_and_judge(function, *calls, dynamic=None, decompose=False, atol=2e-5):
        source = export(function, calls[0], tmp_path / "a.pt2", dynamic=dynamic, decompose=decompose)
        (report,) = lower(source, tmp_path / "b.pt2", "complex").passes
        program = storage.load(tmp_path / "b.pt2")
        requirements.check(program, ["real"])
        judge_module(tmp_path / "b.pt2", Function(function), *calls, convert=as_pairs, atol=atol, rtol=2e-5)
        return report.changes, program

    return lower_and_judge


@pytest.mark.parametrize("decompose", [False, True])
def test_all_of_torch_fft_with_its_norms_lengths_and_dims(check, decompose):
    def function(x, z):
        results = [fft.fft(x), fft.ifft(x.long()), fft.irfft(x), fft.hfft(x, 7), fft.fftshift(z), fft.ifftshift(z, 1)]
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
            one, two, many = (getattr(fft, name + suffix) for suffix in ("", "2", "n"))
            a = x if name in ("rfft", "ihfft") else z.conj()
            results += [one(a, 9, 0, "ortho"), two(a, (3, -1), norm="forward"), many(a, (4, 7), (2, 0)), many(a)]
        return results

    check(function, (torch.randn(3, 5, 6), crandn(3, 5, 6)), decompose=decompose)


def test_a_dynamic_length_works_at_odd_and_even_sizes_and_is_reported(check):
    def function(x, z):
        n = x.shape[-1]
        convolved = fft.irfft(fft.rfft(x, 2 * n) * fft.rfft(x.flip(-1), 2 * n), 2 * n)[..., :n]
        shifted = fft.fftshift(fft.ifft2(z, norm="ortho"))
        return convolved, fft.irfft(fft.rfft(x), n), shifted, fft.hfft(z), fft.fft(x, 40)

    calls = [(torch.randn(2, n), crandn(3, m)) for n, m in ((10, 6), (7, 11), (30, 4))]
    changes, _ = check(function, *calls, dynamic=[{1: Dim.DYNAMIC}] * 2)
    assert changes.warnings and all("n²" in warning for warning in changes.warnings)


def test_long_transforms_share_small_tables_and_keep_a_dynamic_batch(check):
    def function(x):
        return fft.rfft(x, norm="ortho"), fft.rfft(x.sin(), norm="ortho"), fft.rfft(x, 65537, norm="ortho")

    changes, program = check(function, (torch.randn(2, 65536),), (torch.randn(3, 65536),), dynamic=[{0: Dim.DYNAMIC}])
    tables = [bytes(weight.blob.read()) for weight in program.weights.values()]
    assert not changes.warnings and len(set(tables)) == len(tables) and sum(map(len, tables)) < 16e6


@pytest.mark.parametrize("dynamic", [False, True])
def test_stft_and_istft_with_their_options(check, dynamic):
    def function(x, z):
        window, short = torch.hann_window(16) + 0.1, torch.hamming_window(11)
        stft = partial(torch.stft, return_complex=True)
        spectrum, both = stft(x, 16, 5, window=window), stft(z, 15, 4, 11, short, normalized=True)
        return (
            spectrum,
            both,
            stft(x[0], 16, 6, 10, center=False, onesided=False, return_complex=False),
            stft(x, 16, 4, 12, center=False, align_to_window=True),
            stft(x, 16, 20, window=window * (1 + 1j), pad_mode="circular"),
            torch.istft(spectrum, 16, 5, window=window),
            torch.istft(spectrum[0] * 1j, 16, 3, 11, short, length=25),
            torch.istft(spectrum, 16, 16, center=False, length=400),
            torch.istft(both, 15, 4, 11, short * (2 + 1j), normalized=True, return_complex=True),
            torch.istft(both[:14], 14),
        )

    calls = [(torch.randn(batch, n), crandn(n)) for batch, n in ((2, 64), (3, 91), (4, 50))[: 3 if dynamic else 1]]
    check(function, *calls, dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}] if dynamic else None)


def test_windows_and_frequencies_become_constants_that_no_write_reaches(check):
    def function(x):
        written = torch.hamming_window(12)
        written *= x[0]
        windows = [torch.hamming_window(12), torch.hamming_window(12, False, 0.6, 0.4), torch.hann_window(12, False)]
        windows += [torch.kaiser_window(12, True, 5.0), torch.bartlett_window(12), fft.fftfreq(12, 0.1), written]
        return (
            fft.rfft(x * torch.stack(windows)[:, None]),
            fft.rfftfreq(7),
            torch.blackman_window(5, dtype=torch.double),
        )

    _, program = check(function, (torch.randn(2, 12),), (torch.randn(2, 12),))
    assert not [node for node in program.graph if node.packet.endswith(("window", "freq"))]


def test_frames_are_gathered_unless_their_memory_is_written(check):
    def function(x):
        signal = x * 2
        written, across = signal.unfold(1, 4, 4), x.t().unfold(0, 6, 4)
        written[:, 0] += 1
        return fft.rfft(written), fft.rfft(across), across.reshape(-1), x.unfold(-1, 5, 7), signal

    calls = (torch.randn(2, 20),), (torch.randn(3, 20),)
    _, program = check(function, *calls, dynamic=[{0: Dim.DYNAMIC}])
    assert [node.arg("size") for node in program.graph if node.packet == "aten.unfold"] == [4]


def test_complex_frames_are_gathered_too(check):
    def deep_filter(spectrum, taps):
        frames = torch.view_as_complex(spectrum).unfold(1, 3, 1)
        return torch.einsum("btfn,fn->btf", frames, torch.view_as_complex(taps))

    calls = [(torch.randn(2, length, 4, 2), torch.randn(4, 3, 2)) for length in (7, 9)]
    _, program = check(deep_filter, *calls, dynamic=[{1: Dim.DYNAMIC}, None])
    assert not [node for node in program.graph if "unfold" in node.op]


def test_resolving_the_inverse_transform_of_a_real_signal_copies_it(check):
    def function(x):
        lazy = fft.ifft(x), fft.ihfftn(x[0]), fft.ihfftn(x, s=[4]), fft.ihfft2(x, dim=[0])
        plain = fft.ihfftn(x), fft.ihfft2(x), fft.ifftn(x[0])
        return [z.resolve_conj().mul_(2) + z for z in (*lazy, *plain)]

    check(function, (torch.randn(2, 6),))


def test_a_transform_writes_to_its_out_argument(check):
    def function(x):
        signal, spectrum = torch.zeros(2, 10), torch.zeros(2, 4, dtype=torch.complex64)
        fft.irfft(x, out=signal)
        fft.rfft(x, out=spectrum)
        return signal, spectrum

    check(function, (torch.randn(2, 6),))


def solvers(a, b):
    triangle = a / a.shape[-1] + torch.eye(a.shape[-1]) * (1 + 1j)
    return (
        linalg.solve(a, b),
        linalg.solve(a, b[..., 0]),
        *linalg.solve_ex(a[0], b.mT, left=False),
        linalg.inv(a),
        linalg.solve_triangular(triangle, b[0], upper=True),
        linalg.solve_triangular(triangle, b.mT, upper=False, left=False, unitriangular=True),
        torch.cholesky_solve(b, triangle.tril(-1) + torch.eye(a.shape[-1])),
    )


def needing_pivots(batch, n):
    """Well conditioned, with a zero on top of the first column."""
    a = (crandn(batch, n, n) / n**0.5 + 3 * torch.eye(n)).flip(-1)
    a[:, 0, 0] *= n == 1
    return a, crandn(batch, n, 2)


@pytest.mark.parametrize(("n", "decompose"), [(1, False), (4, False), (2, True), (17, False)])
def test_systems_are_unrolled_when_small_and_real_when_large(check, n, decompose):
    _, program = check(solvers, needing_pivots(5, n), decompose=decompose)
    assert any("solve" in node.op for node in program.graph) == (n > 16)


def test_only_an_unrolled_system_loses_its_check_for_a_singular_matrix(tmp_path):
    a, _ = needing_pivots(2, 2)
    source = export(lambda a: (linalg.inv(a), linalg.inv(a.real)), [a], tmp_path / "a.pt2", decompose=True)
    lower(source, tmp_path / "b.pt2", "complex")
    assert sum("with_effects" in node.op for node in storage.load(tmp_path / "b.pt2").graph) == 1
    module = torch.export.load(tmp_path / "b.pt2").module()
    torch.testing.assert_close(module(as_pairs(a)), as_pairs((linalg.inv(a), linalg.inv(a.real))))
    with pytest.raises(linalg.LinAlgError, match="singular"):
        module(as_pairs(a.real * 1j))


def test_determinants_and_info_tell_a_singular_matrix(check):
    a, _ = needing_pivots(3, 3)
    a[1, :, 1] = 0
    check(lambda a: (linalg.det(a), *linalg.slogdet(a), linalg.inv_ex(a).info), (a,))


def test_factors_that_are_read_are_refused(check):
    with pytest.raises(CannotLower, match="LU factors are read"):
        check(lambda a: torch.ops.aten._linalg_det(a)[1], (crandn(3, 3),))
