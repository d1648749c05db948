"""`torch.vmap` over complex values."""

import pytest
import torch
from torch import fft, nn, vmap
from torch.export import Dim

from lowering.errors import CannotLower
from lowering.ir import targets
from tests.judge import as_pairs, judge, judge_module
from tests.passes.complex.checks import assert_real, check, z
from tests.programs import Function, export, lower, ops_of


def dims(x, w, r):
    def both(row):
        return row * w.conj(), (row * row).abs()

    columns = vmap(lambda column: column.reshape(column.shape[0], 1).exp(), -1, -1)(x)
    return *vmap(both, -2, (-1, 1))(x), columns.reshape(-1), vmap(lambda row: w)(x)


def nested(x, w, r):
    table = vmap(vmap(lambda a, b: a * b + b.real, (0, None), -1), (None, 0), 1)(w, x[:, 0])
    return table, vmap(vmap(lambda a, b: torch.polar(b, a.imag)), 1, -1)(x, r)


def mixed(x, w, r):
    def entry(row, real):
        return torch.outer(row, w) @ torch.complex(real, -real), (real * 2).relu(), row.real > 0

    return *vmap(entry)(x, r), vmap(lambda real: (real * 1j + w).angle())(r)


def writes(x, w, r):
    def entry(row):
        out = torch.zeros_like(row)
        out[:2] = row[2:] * w[:2]
        out.imag.add_(1)
        row.mul_(2j)
        return out, row[1:]

    y = x * 1
    out, tail = vmap(entry)(y)
    tail += 1
    return out, y


def transforms(x, w, r):
    rows = vmap(lambda row: fft.ifft(fft.fft(row, 6) * 2j))(x)
    halves = vmap(lambda real: fft.irfft(fft.rfft(real, norm="ortho") * w[:3]))(r)
    planes = vmap(vmap(lambda row: fft.fft2(row.reshape(2, 2))), 1)(torch.stack([x, x * w]))
    return rows, halves, planes


def regions(x, w, r):
    with torch.autocast("cpu", torch.bfloat16):
        product = vmap(lambda real: (real[None] @ w.real[:, None]).float() * w)(r)
    return product, vmap(torch.no_grad()(lambda row: (row * w).flatten()))(x)


@pytest.mark.parametrize("function", [mixed, writes, transforms, regions])
def test_a_vmap_is_lowered_for_any_batch(tmp_path, function):
    calls = [(z(rows, 4), z(4), torch.randn(rows, 4)) for rows in (3, 5)]
    check(tmp_path, function, *calls, dynamic=[{0: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC}], atol=1e-4)
    assert not set(ops_of(tmp_path / "out.pt2")) & set(targets.VMAP)


def test_any_dims_are_mapped_over(tmp_path):
    """PyTorch exports an `out_dims` other than 0 only strictly, and for static shapes."""
    model, args = Function(lambda *args: (dims(*args), nested(*args))), (z(3, 4), z(4), torch.randn(3, 4))
    torch.export.save(torch.export.export(model, args, strict=True), tmp_path / "a.pt2")
    lower(tmp_path / "a.pt2", tmp_path / "b.pt2", "complex")
    assert_real(tmp_path / "b.pt2")
    judge_module(tmp_path / "b.pt2", model, args, convert=as_pairs, atol=1e-4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_an_op_with_no_batching_rule_is_lowered_for_each_entry(tmp_path):
    def spectrogram(signal):
        return torch.stft(signal, 8, window=torch.hann_window(8), return_complex=True)

    check(tmp_path, vmap(spectrogram, 1), (torch.randn(16, 2),))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_the_same_random_numbers_are_drawn(tmp_path, randomness):
    noisy, x = vmap(lambda row: row * torch.randn(4) + torch.rand_like(row), randomness=randomness), z(3, 4)
    lower(export(noisy, [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", "complex")
    torch.manual_seed(0)
    judge(tmp_path / "b.pt2", [((as_pairs(x),), {})], [as_pairs(noisy(x))])


class Mapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4, dtype=torch.complex64)

    def forward(self, x):
        return vmap(torch.dot)(x.real, x.imag), vmap(self.mix, 1, chunk_size=2)(x)


def test_a_real_vmap_stays_and_new_nodes_keep_their_module(tmp_path):
    check(tmp_path, Mapped(), (z(4, 3),))
    assert ops_of(tmp_path / "out.pt2").count(targets.OPENS_VMAP) == 1
    assert lower(tmp_path / "in.pt2", tmp_path / "part.pt2", "complex:only=mix", verify=True).verification


def test_an_op_without_a_real_form_is_named(tmp_path):
    source = export(vmap(lambda matrix: torch.linalg.eig(matrix)[0]), [z(2, 3, 3)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower, match=r"no real form for aten\.linalg_eig"):
        lower(source, tmp_path / "b.pt2", "complex")
