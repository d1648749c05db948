import random

import pytest
import torch
from torch.export import Dim

from lowering.bridge.exported import from_exported, to_exported
from lowering.driver.pipeline import apply
from lowering.errors import CannotLower
from lowering.passes.decompose import Decompose
from tests.judge import judge_module
from tests.programs import Function, export, lower

VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.dim()), 0),
    lambda x: x[..., ::2],
    lambda x: x[-1:],
    lambda x: x[None][0],
    lambda x: x[..., 0] if x.dim() > 1 else x,
    lambda x: x.flatten(),
    lambda x: x.contiguous(),
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x[None].unbind(0)[0],
    lambda x: x.diagonal() if x.dim() > 1 else x,
    lambda x: x.expand(2, *x.shape)[1],
    lambda x: x.unfold(-1, 1, 2),
    lambda x: x.detach().float(),
]
WRITES = [
    lambda x, y: x.add_(y.sum()),
    lambda x, y: x.mul_(y.double().mean()[None] if x.dim() else 2),
    lambda x, y: x.copy_(x.flip(0) + 1),
    lambda x, y: x.copy_(y.amax()),
    lambda x, y: x.zero_(),
    lambda x, y: x.masked_fill_(x > 0, -1.5),
    lambda x, y: x.clamp_(-1, 1).sin_(),
    lambda x, y: x.__setitem__(torch.tensor([0]), 3.0),
]


def chain(seed):
    def function(module, x):
        chance = random.Random(seed)
        values = [x, module.state, (x * 2).transpose(0, 1)]
        for _ in range(12):
            a, b = chance.choice(values[-3:]), chance.choice(values)
            if chance.random() < 0.6:
                values.append(chance.choice(VIEWS)(a))
            else:
                chance.choice(WRITES)(chance.choice([a, b]), b)
        return [value + 0 for value in values]

    return Function(function, state=torch.linspace(-1, 1, 12).view(3, 4))


@pytest.mark.parametrize("seed", range(12))
def test_random_views_and_writes_keep_outputs_inputs_and_state(seed):
    x = torch.randn(2, 3, 4)
    program = from_exported(torch.export.export(chain(seed), (x.clone(),)))
    apply(program, [Decompose(to="core" if seed % 2 else "functional")])
    exported = to_exported(program)
    assert exported.dialect == "ATEN"  # for which stock load refuses any op that writes
    lowered, eager, ours, theirs = exported.module(), chain(seed), x.clone(), x.clone()
    for _ in range(2):
        torch.testing.assert_close((lowered(ours), ours, lowered.state), (eager(theirs), theirs, eager.state))


class Training(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.register_buffer("a", torch.zeros(4))
        self.register_buffer("b", torch.ones(4))

    def forward(self, x):
        kept = self.a.clone()
        self.a[:] = self.b
        self.b.copy_(kept)
        out = torch.zeros(x.shape[0], 8)
        out[1:, :4] = self.norm(x)[1:]
        out.unsqueeze_(0)
        return out, self.a + self.norm.running_mean


def test_statistics_and_swapped_buffers_carry_over_with_a_dynamic_batch(tmp_path):
    source = export(Training(), [torch.randn(5, 4)], tmp_path / "a.pt2", dynamic=[{0: Dim.DYNAMIC}])
    lower(source, tmp_path / "b.pt2", "decompose")
    judge_module(tmp_path / "b.pt2", Training(), *[(torch.randn(n, 4),) for n in (5, 9, 3)])


@torch.library.custom_op("decompose_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x += by


def test_a_custom_op_that_writes_is_wrapped():
    def function(x):
        y = x * 2
        bump(y[1], 1.5)
        return y

    x = torch.randn(3, 4)
    program = from_exported(torch.export.export(Function(function), (x,)))
    apply(program, [Decompose(to="functional")])
    torch.testing.assert_close(to_exported(program).module()(x), function(x))


def test_a_write_to_memory_that_two_buffers_share_is_refused(tmp_path):
    shared = torch.zeros(4)
    module = Function(lambda m, x: m.a.add_(x[:2]).sum() + m.b, a=shared[:2], b=shared)
    source = export(module, [torch.randn(4)], tmp_path / "a.pt2")
    with pytest.raises(CannotLower, match="whose memory another weight shares"):
        lower(source, tmp_path / "b.pt2", "decompose")


def test_a_plain_attribute_that_is_written_carries_over_as_a_buffer(tmp_path):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.length = torch.zeros(1)

        def forward(self, x):
            return x * self.length.add_(2)

    module = Counter()  # export itself advances it
    source = export(module, [torch.randn(4)], tmp_path / "a.pt2")
    lower(source, tmp_path / "b.pt2", "decompose")
    judge_module(tmp_path / "b.pt2", module, *[(torch.randn(4),) for _ in range(3)])


@pytest.mark.parametrize("level", ["functional", "core"])
def test_lazy_conjugates_are_read_and_written_as_in_eager(tmp_path, level):
    def function(z):
        copy, shared = z.conj().resolve_conj(), z * 2
        copy.mul_(3)
        shared.conj().imag.add_(1)
        shared.conj().imag.resolve_neg().add_(5)
        inverse = torch.fft.ifft(z.real)
        inverse.resolve_conj().mul_(2)
        return z + 0, shared, torch.view_as_real(copy), z.mH[1:].imag + 0, inverse.imag + 0

    z = torch.randn(3, 4, dtype=torch.complex64)
    lower(export(function, [z], tmp_path / "a.pt2"), tmp_path / "b.pt2", f"decompose:to={level}")
    judge_module(tmp_path / "b.pt2", function, (z,))


def test_meta_buffers_are_not_taken_to_share_memory(tmp_path):
    with torch.device("meta"):
        module = Function(lambda m, x: m.a.add_(x) + m.b, a=torch.zeros(4), b=torch.zeros(4))
        source = export(module, [torch.randn(4)], tmp_path / "a.pt2")
    lower(source, tmp_path / "b.pt2", "decompose")
    assert list(torch.export.load(tmp_path / "b.pt2").graph_signature.buffers_to_mutate.values()) == ["a"]


@pytest.mark.parametrize("chance, is_training", [(0.5, False), (0.0, True)])
def test_a_write_to_an_idle_dropout_reaches_its_operand(tmp_path, chance, is_training):
    def function(x):
        hidden = x.sin()
        torch.nn.functional.dropout(hidden, chance, is_training).add_(3)
        return hidden

    lower(export(function, [torch.randn(4)], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose")
    judge_module(tmp_path / "b.pt2", function, (torch.randn(4),))


def test_resolving_a_factor_that_pytorch_conjugates_lazily_copies_it(tmp_path):
    def function(a):
        factors = torch.linalg.lu_factor_ex(a)[:2]
        solved = [torch.linalg.lu_solve(*factors, a + 1, left=left) for left in (True, False)]
        return [(z.resolve_conj().mul_(2) + z).abs() for z in (*torch.svd(a)[::2], *solved)]

    a = torch.randn(3, 3, dtype=torch.complex64)
    lower(export(function, [a], tmp_path / "a.pt2"), tmp_path / "b.pt2", "decompose:to=functional")
    judge_module(tmp_path / "b.pt2", Function(function), (a.flip(0),))
