"""Whether two tensors share memory is the same after the pass, as later writes and the caller can see."""

from functools import partial
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import fft
from torch.export import Dim

from lowering.errors import CannotLower
from tests.judge import as_pairs, judge
from tests.passes.complex.checks import check, z
from tests.programs import Function, export, lower

control = torch.ops.higher_order  # `torch.cond` would compile, slowly


def branch(a):
    return control.cond(a.real.sum() > 0, lambda a: (a * 1,), lambda a: (a + 0,), (a,))[0]


def idle_loop(a):
    return control.while_loop(lambda n, a: n < 0, lambda n, a: (n + 1, a * 1), (torch.tensor(0), a), ())[1]


def without_grad(a):
    with torch.no_grad():
        return a[:]


DROPOUTS = [F.dropout, F.alpha_dropout, F.feature_alpha_dropout, F.dropout1d]
# Each takes a complex matrix of any number of rows and 4 columns.
OPS = {
    "dropouts": [
        *(partial(dropout, p=0.5, training=False) for dropout in DROPOUTS),
        *(partial(dropout, p=0.0, training=True) for dropout in DROPOUTS),
        lambda a: F.dropout(a.t()[1:], 0.5, False), lambda a: F.dropout(a.conj(), 0.5, False),
        lambda a: F.dropout(a, 0.5, False, inplace=True), lambda a: torch.native_dropout(a, 0.5, False)[0],
    ],
    "casts": [
        lambda a: a.to(a.dtype), lambda a: a.to(a.dtype, copy=True), lambda a: a.to("cpu"), lambda a: a.to(a[0]),
        lambda a: a.type_as(a[0]), lambda a: a.cfloat(), lambda a: a.cdouble(), lambda a: a.real.to(a.dtype),
        lambda a: a.real.type_as(a), lambda a: a.to(torch.float32), lambda a: a.conj().to(a.dtype),
        lambda a: a.t().to(memory_format=torch.contiguous_format), lambda a: a.to_dense(),
    ],
    "layouts": [
        lambda a: a.contiguous(), lambda a: a[:, :2].contiguous(), lambda a: a.t().contiguous(), lambda a: a.flatten(),
        lambda a: a.t().flatten(), lambda a: a[:, :2].reshape(-1), lambda a: a.ravel(), lambda a: a[:, 1:].ravel(),
        lambda a: a.reshape_as(a), lambda a: a[:, :2].reshape_as(a[:, 2:].flatten()),
        lambda a: a.sum_to_size(a.shape),
        lambda a: a.view(1, -1, 2, 2).contiguous(memory_format=torch.channels_last), lambda a: torch.atleast_3d(a),
        lambda a: torch.broadcast_tensors(a[0], a)[1], lambda a: torch.cartesian_prod(a[0]),
        lambda a: a[0, 0].unfold(0, 1, 1),
    ],
    "conjugates": [
        lambda a: a.conj(), lambda a: a.resolve_conj(), lambda a: a.resolve_neg(), lambda a: a.conj().resolve_conj(),
        lambda a: a.conj_physical(), lambda a: a.conj().conj_physical(), lambda a: a.real, lambda a: a.imag,
        lambda a: a.conj().real, lambda a: a.real.conj_physical(), lambda a: a.conj().conj().resolve_conj(),
        lambda a: a.positive(), lambda a: torch.complex(a.real, a.imag).real,
    ],
    "identities": [
        lambda a: F.pad(a, (0, 0)), lambda a: F.pad(a, (0, -1)), lambda a: F.pad(a, (0, 0), "circular"),
        lambda a: a * 1, lambda a: a / 1, lambda a: a + 0, lambda a: a**1, lambda a: a[0, 0].sum(),
        lambda a: a[:1].prod(0), lambda a: a[:1].cumprod(0), lambda a: torch.cat([a]), lambda a: torch.hstack([a]),
        lambda a: torch.einsum("ij->ji", a), lambda a: torch.einsum("ij->ij", a), lambda a: torch.einsum("ij->i", a),
        lambda a: torch.einsum("ij->i", a[:, :1]), lambda a: a.roll(0, 1), lambda a: a.rot90(0), lambda a: a.diff(0),
        lambda a: a.flip([]), lambda a: a.repeat(1, 1), lambda a: torch.linalg.matrix_power(a[:1, :1], 1),
        lambda a: torch.narrow_copy(a, 1, 0, 4), lambda a: torch.block_diag(a),
    ],
    "transforms": [
        lambda a: fft.fft(a[:, :1]), lambda a: fft.ifft(a, n=1), lambda a: fft.irfft(a, n=1),
        lambda a: fft.rfft(a.real, n=1), lambda a: fft.fftn(a, dim=()), lambda a: fft.fftshift(a[:, :1], 1),
    ],
    "subgraphs": [branch, idle_loop, without_grad],
}  # fmt: skip


def written(ops):
    """A write to the result, and one to the operand, of each op."""

    def run(x):
        seen = []
        for op in ops:
            operand = x * 2
            result = op(operand)
            result.mul_(3)
            operand.add_(1)
            seen += [operand.clone(), result.clone()]
        return seen

    return run


@pytest.mark.parametrize("kind", OPS)
def test_a_write_reaches_what_it_did(tmp_path, kind):
    x = z(3, 4)
    source = export(written(OPS[kind]), [x], tmp_path / "a.pt2")
    lower(source, tmp_path / "b.pt2", "complex")
    expected = as_pairs(torch.export.load(source).module()(x))  # export itself changes what some dropouts return
    judge(tmp_path / "b.pt2", [((as_pairs(x),), {})], [expected], atol=1e-4, rtol=1e-5)


def test_a_write_reaches_what_it_did_at_any_size(tmp_path):
    """Some of these copy three rows, but return one row as it is."""
    ops = [lambda a: a[:, :2].contiguous(), lambda a: a[:, :2].reshape(-1), lambda a: a[:, 1:].flatten()]
    ops += [OPS[kind][0] for kind in ("dropouts", "casts", "transforms")]
    ops += [lambda a: a[:, 1:].ravel(), lambda a: a.cfloat(), lambda a: a * 1]
    check(tmp_path, written(ops), (z(3, 4),), (z(1, 4),), (z(5, 4),), atol=1e-4, dynamic=[{0: Dim.DYNAMIC}])


def test_a_copy_of_a_conjugate_is_resolved(tmp_path):
    def run(x):
        copies = [x.mH.contiguous(), x.mH.reshape(-1)]
        return [(copy.resolve_conj().mul_(2), copy.imag.add_(1), copy)[-1] for copy in copies]

    check(tmp_path, run, (z(3, 4),))


def sharers(tensors):
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [(a, b) for a, b in combinations(range(len(memory)), 2) if memory[a] == memory[b]]


@pytest.mark.parametrize("kind, spec", [*((kind, "complex") for kind in OPS), ("conjugates", "complex:io=keep")])
def test_outputs_share_memory_with_inputs_and_each_other_as_they_did(tmp_path, kind, spec):
    def run(x):
        operands = [x * 2 for _ in OPS[kind]]
        return [*(op(x) for op in OPS[kind]), *operands, *(op(a) for op, a in zip(OPS[kind], operands, strict=True))]

    x = z(3, 4)
    lower(export(run, [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", spec)
    given = x if "keep" in spec else torch.view_as_real(x)
    before = [x, *torch.export.load(tmp_path / "a.pt2").module()(x)]
    after = [given, *torch.export.load(tmp_path / "b.pt2").module()(given)]
    plain = [position for position, tensor in enumerate(before) if not tensor.is_conj()]
    assert sharers([after[position] for position in plain]) == sharers([before[position] for position in plain])


WIDENINGS = [
    lambda x, wide: x.double(), lambda x, wide: x.to(torch.float64), lambda x, wide: x.to("cpu", torch.float64),
    lambda x, wide: x.to(wide), lambda x, wide: x.type_as(wide), lambda x, wide: x.type(torch.float64),
    lambda x, wide: x.to(dtype=torch.float64, device="cpu"), lambda x, wide: torch.ops.aten.to.other(x, wide),
    lambda x, wide: torch.view_as_complex(x.view(-1, 2, 2)).cdouble(), lambda x, wide: x[:, ::2].double().view(-1),
    lambda x, wide: x[:1].expand(2, 4).double(), lambda x, wide: x.double().float().double(),
]  # fmt: skip


def test_a_cast_that_truncation_makes_idle_still_copies(tmp_path):
    def run(x):
        wide, seen = x.double(), []
        for widen in WIDENINGS:
            y = widen(x, wide)
            y *= 2
            for narrow in (y.real.float(), y.real.type_as(x), y.real.double()):
                narrow += 1
            seen += [fft.fft(y).abs().float(), x.clone()]
        return *seen, fft.rfft(x[:, ::2].double().view(-1)).abs().float()

    calls = (torch.randn(3, 4),), (torch.randn(5, 4),)
    check(tmp_path, run, *calls, spec="complex:truncate_double=true", dynamic=[{0: Dim.DYNAMIC}], atol=1e-4)


def test_truncation_leaves_the_callers_tensor_alone(tmp_path):
    def run(x):
        y = x.double()
        y *= 2
        same = x.double()
        return fft.rfft(y).abs(), same, fft.rfft(same)

    x = torch.ones(8)
    lower(export(run, [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", "complex:truncate_double=true")
    torch.export.load(tmp_path / "b.pt2").module()(x)[1].zero_()
    assert x.tolist() == [1] * 8


def test_an_idle_dropout_writes_through_to_a_buffer(tmp_path):
    def step(self, x):
        F.dropout(self.state, 0.5, training=False).mul_(2)
        return self.state + x

    x, state = z(3), z(3)
    lower(export(Function(step, state=state.clone()), [x], tmp_path / "a.pt2"), tmp_path / "b.pt2", "complex")
    module = torch.export.load(tmp_path / "b.pt2").module()
    for factor in (2, 4):
        torch.testing.assert_close(torch.view_as_complex(module(torch.view_as_real(x))), state * factor + x)


def test_a_conjugate_that_leaves_a_region_and_is_written_is_refused(tmp_path):
    def run(x):
        with torch.no_grad():
            view = x.conj()
        return view.mul_(1j)

    with pytest.raises(CannotLower, match="returns a conjugate whose memory is written"):
        lower(export(run, [z(3)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "complex")


FOREACH = {
    "a part twice": lambda y: torch._foreach_add_([y, y[:1]], 1.0),
    "reads what it wrote": lambda y: torch._foreach_sub_([y[0], y[1]], [y[1], y[0]], alpha=2),
    "real and complex": lambda y: torch._foreach_mul_([y, y.real], [2.0, 3.0]),
    "a value": lambda y: torch._foreach_addcmul_([y[0], y[1]], [y[2], y[2]], [y[2], y[0]], 0.5),
    "pure": lambda y: [*torch._foreach_exp([y, y[0]]), *torch._foreach_div([y], y[0, 0]), *torch._foreach_norm([y])],
}


@pytest.mark.parametrize("name", FOREACH)
def test_a_foreach_op_works_on_each_entry_in_turn(name, tmp_path):
    def function(a):
        y = a + 1
        results = FOREACH[name](y)
        return results if name == "pure" else y

    check(tmp_path, function, (z(3, 4),))
