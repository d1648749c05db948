"""Random chains of complex ops, with views and in-place writes, against eager PyTorch."""

import os
import random

import pytest
import torch

from tests.passes.complex.checks import check, z

N = 4
# Each step takes two complex N x N tensors and a real one, and gives a tensor of either kind.
FRESH = [
    lambda a, b, r: a * b, lambda a, b, r: a + r, lambda a, b, r: a - 2j, lambda a, b, r: a * 1, lambda a, b, r: a + 0,
    lambda a, b, r: a @ b / N, lambda a, b, r: a.clone(), lambda a, b, r: torch.complex(r, a.real),
    lambda a, b, r: r.to(torch.complex64), lambda a, b, r: r * 1j, lambda a, b, r: a.abs(), lambda a, b, r: a.flip(-1),
    lambda a, b, r: torch.cat([a[:1], b[1:]], -2), lambda a, b, r: torch.zeros_like(a), lambda a, b, r: r + 1,
    lambda a, b, r: a.to(torch.float32), lambda a, b, r: a.conj_physical(), lambda a, b, r: a + b[0],
    lambda a, b, r: a[torch.arange(N).flip(0)], lambda a, b, r: torch.polar(r, r), lambda a, b, r: a.sum(-1, True) * r,
]  # fmt: skip
VIEWS = [
    lambda a, b, r: a.t(), lambda a, b, r: a.conj(), lambda a, b, r: a.mH, lambda a, b, r: a.real,
    lambda a, b, r: r.t(), lambda a, b, r: a.imag,
    lambda a, b, r: a.reshape(-1).view(N, N), lambda a, b, r: a.contiguous(),
    lambda a, b, r: a.resolve_conj(), lambda a, b, r: a.unsqueeze(-1).squeeze(-1), lambda a, b, r: a.to(a.dtype),
    lambda a, b, r: torch.view_as_complex(torch.view_as_real(a.resolve_conj())), lambda a, b, r: a.detach(),
]  # fmt: skip
WRITES = [
    lambda a, b, r: a.mul_(b.clone()), lambda a, b, r: a.add_(1j), lambda a, b, r: r.mul_(0.5),
    lambda a, b, r: (a[..., :2].copy_(b[..., 2:].clone()), a)[1], lambda a, b, r: (a[1].fill_(2 - 1j), a)[1],
    lambda a, b, r: (a.diagonal().zero_(), a)[1], lambda a, b, r: (a.real.add_(r.clone()), a)[1],
    lambda a, b, r: a.masked_fill_(torch.eye(N).bool(), 1j), lambda a, b, r: a.copy_(r.clone()),
    lambda a, b, r: a.index_put_((torch.tensor([2]),), b[0].clone()), lambda a, b, r: a.neg_(),
    lambda a, b, r: (a.split(2, -1)[1].sub_(r[:, :2].clone()), a)[1], lambda a, b, r: r.copy_(b.abs()),
]  # fmt: skip


def chain(seed):
    def run(a, b, r):
        chance, made = random.Random(seed), [a, b, r]
        for _ in range(14):
            step = chance.choice(chance.choice([FRESH, VIEWS, WRITES]))
            complexes, reals = ([x for x in made if x.is_complex() == wanted][-4:] for wanted in (True, False))
            made.append(step(chance.choice(complexes), chance.choice(complexes), chance.choice(reals)))
        return [x.clone() for x in made]

    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("CHAINS", 40))))
@pytest.mark.sweep
def test_a_random_chain_matches_eager_pytorch(seed, tmp_path):
    calls = [(z(N, N), z(N, N), torch.randn(N, N)) for _ in range(2)]
    check(tmp_path, chain(seed), *calls, atol=1e-4, rtol=1e-4, spec="complex:io=keep" if seed % 5 == 4 else "complex")
