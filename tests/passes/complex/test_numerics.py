import itertools
import random

import pytest
import torch

import lowering
from tests.backends import executorch_runner, onnx_runner
from tests.judge import as_pairs
from tests.passes.complex import opinfo
from tests.passes.complex.checks import check, z
from tests.programs import Function, export, lower


def lowered(function, *inputs):
    program = lowering.lower(torch.export.export(Function(function), inputs), "complex")
    return [output.double() for output in program.module()(*as_pairs(inputs))]


def assert_near(actual, expected, rtol=2e-6):
    """Relative to each element's modulus, against PyTorch in double precision."""
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        got = torch.view_as_complex(got.contiguous()) if wanted.is_complex() else got
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=1e-37, msg=lambda text, at=position: f"{at}: {text}")


def grid(*parts):
    return torch.tensor([complex(re, im) for re, im in itertools.product(parts, repeat=2)], dtype=torch.complex64)


def test_nothing_overflows_or_underflows_where_pytorch_does_not():
    def extremes(a, b):
        return a.abs(), a / b, b / a, a.sgn(), a.sqrt(), a.log(), a.angle(), 1 / a, a.rsqrt(), a.asinh(), a.log1p()

    for scale in (1e30, 1e-30):
        a, b = z(64) * scale, z(64) * scale
        assert_near(lowered(extremes, a, b), extremes(a.cdouble(), b.cdouble()))


def test_large_arguments_saturate():
    def saturating(x, near_overflow):
        return x.tanh() + 2, (x * 1j).tan() + 2, x.sigmoid() + 2, near_overflow.exp()

    x, near_overflow = grid(-200.0, -3.0, 0.5, 200.0), torch.tensor([88.9 + 0.8j, 88.9 - 2.4j])
    assert_near(lowered(saturating, x, near_overflow), saturating(x.cdouble(), near_overflow.cdouble()))


def test_the_sign_of_zero_picks_the_side_of_a_branch_cut():
    names = "sqrt log log1p angle asin acos atan asinh acosh atanh".split()

    def on_the_cuts(x):
        return [*(getattr(torch, name)(x) for name in names), x**0.3, x**0.5]

    x = torch.tensor(
        [complex(*parts[::step]) for parts in itertools.product([-3, -0.5, 0.5, 3], [0.0, -0.0]) for step in (1, -1)]
    )
    # One element at a time: PyTorch's vectorised kernels and its scalar ones differ there, and the latter follow C99.
    expected = [torch.cat(column) for column in zip(*(on_the_cuts(row) for row in x.cdouble().split(1)), strict=True)]
    assert_near(lowered(on_the_cuts, x), expected)


def test_zero_and_infinity_give_what_pytorch_gives(tmp_path):
    def edges(x, infinite):
        return x.abs(), x.sgn(), x.sqrt(), x.angle(), x**2.5, x**0, x.log().real, infinite.abs(), x / infinite

    infinite = torch.tensor([complex(torch.inf, 1), complex(2, -torch.inf)])
    check(tmp_path, edges, (torch.tensor([0j, 2j]), infinite))


def test_scalars_and_real_tensors_promote_as_in_pytorch(tmp_path):
    def mixed(x, real, whole, wide):
        return (
            x * real, real - x, whole / x, x + whole, 2j * whole, real + 1j, x * wide, x * wide[0], real * (1 - 2j),
            x * x.shape[0], x * True, (real > 0) * x, 2 - x, x * 0, x == 1j, real == 1j, torch.where(real > 0, x, 1j),
            torch.add(x, real, alpha=2j), 2**x, x.to(torch.complex128), x.to(torch.float32), real.half() * x,
        )  # fmt: skip

    calls = [(z(n, 3), torch.randn(3), torch.arange(1, 4), torch.randn(3).double()) for n in (2, 4)]
    check(tmp_path, mixed, *calls, dynamic=[{0: torch.export.Dim.DYNAMIC}, None, None, None])


def test_products_and_scans_work_along_a_dynamic_length(tmp_path):
    def scans(x):
        return x.prod(0), x.cumprod(0), x.cumsum(0), x.prod(), x.logsumexp(0), x.var(0), torch.einsum("ab,ac->bc", x, x)

    check(tmp_path, scans, (z(4, 3),), (z(7, 3),), dynamic=[{0: torch.export.Dim.DYNAMIC}], rtol=1e-4)


@pytest.mark.parametrize("dynamic", [None, [{0: torch.export.Dim.DYNAMIC}]])
def test_a_running_log_sum_continues_the_imaginary_part_as_pytorch_does(dynamic, tmp_path):
    calls = [(z(n, 3) * 4,) for n in ((9, 14) if dynamic else (9, 9))]
    calls[1][0][0, 0] = calls[1][0][4, 1] = -torch.inf
    check(tmp_path, lambda x: x.logcumsumexp(0), *calls, dynamic=dynamic)


@pytest.mark.parametrize("size", [1, 4, 17])
def test_cholesky_reads_one_triangle_and_tells_where_it_fails(size, tmp_path):
    def factors(a, indefinite):
        lower, upper = torch.linalg.cholesky(a.tril()), torch.linalg.cholesky(a.triu(), upper=True)
        return lower, upper, torch.linalg.cholesky_ex(indefinite).info, torch.linalg.matrix_exp(a / size**2)

    def call(batch):
        root = z(batch, size, size)
        a = root @ root.mH + torch.eye(size)
        indefinite = a.clone()
        indefinite[0, size // 2, size // 2] = -1
        return a, indefinite

    check(tmp_path, factors, call(2), call(3), dynamic=[{0: torch.export.Dim.DYNAMIC}] * 2)


def for_back_ends(x, w):
    y = x / w
    out = torch.zeros(4, 8, dtype=torch.complex64)
    out[:, :3] = torch.einsum("ab,cb->ac", x, w[:3])
    elementwise = [x.abs(), x.angle(), y, x.sgn(), x.exp(), x.log(), x.sqrt(), x**3, x**0.3, x.tanh(), x.sin()]
    return *elementwise, x.sigmoid(), x.asin(), x.cumprod(1), x.prod(1), x.norm(dim=1), x.mH @ w, out, x[:, [0, 2]]


@pytest.mark.parametrize("runner", [onnx_runner, executorch_runner])
def test_the_real_forms_run_on_back_ends(runner, tmp_path):
    lower(export(for_back_ends, [z(4, 5), z(4, 5)], tmp_path / "in.pt2"), tmp_path / "out.pt2", "complex")
    x, w = z(4, 5), z(4, 5)
    x[0, :2] = torch.tensor([-0.5, 0.25j])  # on the axes, where a back end's atan2 is apt to differ
    outputs = runner(tmp_path / "out.pt2")(*as_pairs((x, w)))
    torch.testing.assert_close(outputs, list(as_pairs(for_back_ends(x, w))), atol=1e-5, rtol=1e-4)


def test_a_slice_of_the_opinfo_suite_has_the_verdicts_of_the_coverage_page():
    published = opinfo.published()
    assert published.keys() == opinfo.entries().keys()
    kinds = [verdict for verdict in published.values() if verdict != opinfo.NOT_EXPORTED]
    assert kinds.count(opinfo.LOWERED) >= 0.85 * len(kinds)
    verdicts = {name: opinfo.judge(name) for name in random.Random(0).sample(sorted(published), 60)}
    assert not {name: found for name, found in verdicts.items() if found[0] != published[name]}
