"""A transform that is too long is refused before any table is computed."""

import pytest
import torch
from torch import fft

from lowering.errors import CannotLower
from lowering.passes.complex.spectral.transform import LONGEST, check_lengths
from tests.programs import export, lower, ops_of

HUGE, PRIME = 2**40, 2**31 - 1
KINDS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]


@pytest.fixture(autouse=True)
def no_table_is_computed(monkeypatch):
    def fail(*_):
        pytest.fail("a table was computed")

    monkeypatch.setattr("lowering.bridge.recorder.Recorder.constant", fail)


def too_long(x):
    signal = x[0, :1].expand(HUGE)
    return [
        *(getattr(fft, kind)(x, HUGE) for kind in KINDS),
        *(getattr(fft, f"{kind}n")(x, lengths) for kind in KINDS for lengths in ((PRIME, 4), (4, PRIME))),
        fft.fft2(x, (2, LONGEST + 1)),
        fft.rfft(signal),
        torch.stft(signal, HUGE, center=False, return_complex=False),
        torch.istft(torch.complex(x, x)[:1].expand(HUGE // 2 + 1, 4), HUGE, window=signal),
        torch.hann_window(HUGE),
        fft.fftfreq(HUGE),
    ]


@pytest.mark.filterwarnings("ignore:.*(window|return_complex)")
def test_every_transform_past_the_limit_is_named(tmp_path):
    source = export(too_long, [torch.ones(4, 4)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower) as caught:
        lower(source, tmp_path / "b.pt2", "complex")
    reasons = [problem.reason for problem in caught.value.problems]
    assert len(reasons) == 3 * len(KINDS) + 6
    assert all(reason.endswith("is over the limit of 16,777,216") for reason in reasons), reasons
    assert not (tmp_path / "b.pt2").exists()


def test_a_decomposed_one_is_refused_too_and_can_be_kept(tmp_path):
    source = export(lambda x: fft.rfft(x, HUGE).abs(), [torch.ones(4)], tmp_path / "a.pt2", decompose=True)
    with pytest.raises(CannotLower, match="its length of 1,099,511,627,776 is over the limit"):
        lower(source, tmp_path / "b.pt2", "complex")
    lower(source, tmp_path / "b.pt2", "complex:unsupported=keep")
    assert "aten._fft_r2c.default" in ops_of(tmp_path / "b.pt2")


def test_the_limit_itself_is_allowed():
    check_lengths(LONGEST)
    with pytest.raises(CannotLower):
        check_lengths(LONGEST + 1)
