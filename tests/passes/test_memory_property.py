"""No pass changes which values share memory.

Random programs of casts, views, ops that may return their operand, control flow and writes are lowered, and called
twice. Stock PyTorch on the original says what the outputs, the inputs and the buffers then hold. Every step is exact
in float32, so a difference is never rounding. MEMORY_SEEDS=100:200 tries other programs.
"""

import copy
import os
import random
from typing import NamedTuple

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch import nn

import lowering.runtime
from lowering.errors import CannotLower
from tests.judge import as_pairs
from tests.passes.shard.ranks import run_ranks
from tests.programs import export, lower

SEEDS = range(*map(int, os.environ.get("MEMORY_SEEDS", "0:16").split(":")))
STEPS = 16
QUANTIZE_OPS = "torch.ao.quantization.fx._decomposed"
GRID = torch.tensor([[1, 2, 2]])
control, quantized = torch.ops.higher_order, torch.ops.quantized_decomposed  # `torch.cond` would compile, slowly


def widen(a):
    return a.to(torch.complex128) if a.is_complex() else a.double()


def narrow(a):
    return a.to(torch.complex64) if a.is_complex() else a.float()


def branch(a, flag):
    return control.cond(flag, lambda b: (b.clone(),), lambda b: (b.clone().add_(1),), (a.contiguous(),))[0]


def maybe_copy(a, flag):
    return control.cond(flag, lambda b: (b,), lambda b: (b + 1,), (a.contiguous(),))[0]


def loop(a, turns):
    carried = (torch.zeros((), dtype=torch.int64), a.contiguous())
    return control.while_loop(lambda turn, b: turn < turns, lambda turn, b: (turn + 1, b + 1), carried, ())[1]


def without_grad(a):
    with torch.no_grad():
        return narrow(a)[:]


def requantize(a):
    grid = (0.25, 0, -(2**15), 2**15 - 1, torch.int16)
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(a, *grid), *grid)


# Each takes a value and the model, and returns a value.
MAKERS = {
    "widen": lambda a, model: widen(a),
    "narrow": lambda a, model: narrow(a),
    "widen and narrow": lambda a, model: narrow(widen(a)),
    "copying cast": lambda a, model: a.to(a.dtype, copy=True),
    "type_as": lambda a, model: a.type_as(model.state),
    "transpose": lambda a, model: a.transpose(0, -1),
    "every other": lambda a, model: a[..., ::2],
    "tail": lambda a, model: a[1:],
    "row": lambda a, model: a[-1],
    "chunk": lambda a, model: a.chunk(2)[0],
    "diagonal": lambda a, model: a.diagonal(),
    "detach": lambda a, model: a.detach(),
    "contiguous": lambda a, model: a.contiguous(),
    "flatten": lambda a, model: a.flatten(),
    "reshape": lambda a, model: a.reshape(2, -1),
    "idle dropout": lambda a, model: F.dropout(a, 0.5, training=False),
    "idle alpha dropout": lambda a, model: F.alpha_dropout(a, 0.0, training=True),
    "idle native dropout": lambda a, model: torch.native_dropout(a, 0.5, False)[0],
    "resolve": lambda a, model: a.resolve_conj().resolve_neg(),
    "positive": lambda a, model: +a,
    "einsum": lambda a, model: torch.einsum("ij->ji", a),
    "sum_to_size": lambda a, model: a.sum_to_size(a.shape),
    "clone": lambda a, model: a.clone(),
    "times one": lambda a, model: a * 1,
    "cat of one": lambda a, model: torch.cat([a]),
    "empty pad": lambda a, model: F.pad(a, (0, 0)),
    "empty roll": lambda a, model: a.roll(0, 0),
    "no_grad": lambda a, model: without_grad(a),
    "cond": lambda a, model: branch(a, model.state.sum() > 0),
    "known cond": lambda a, model: branch(a, model.table.sum() > 0),
    "cond that may return its operand": lambda a, model: maybe_copy(a, model.state.sum() > 0),
    "loop of no turns": lambda a, model: loop(a, 0),
    "loop of two turns": lambda a, model: loop(a, 2),
    "map": lambda a, model: control.map_impl(lambda row: (row + 1,), [a], [])[0],
    "layer": lambda a, model: model.middle(a),
    "requantize": lambda a, model: requantize(a),
}
COMPLEX_MAKERS = {
    "to complex": lambda a, model: a.to(torch.complex64),
    "real": lambda a, model: a.real,
    "imag": lambda a, model: a.imag,
    "view_as_real": lambda a, model: torch.view_as_real(a),
    "view_as_complex": lambda a, model: torch.view_as_complex(a.unflatten(-1, (-1, 2))),
    "conj": lambda a, model: a.conj(),
    "conj_physical": lambda a, model: a.conj_physical(),
    "times i": lambda a, model: a * 1j,
    "fft in double": lambda a, model: torch.fft.fft(widen(a), 4),
    "fft of one": lambda a, model: torch.fft.fft(a[..., None])[..., 0],
}
# Each writes to `a`. They read `b` whole first, since PyTorch leaves open what a partial overlap gives.
WRITES = {
    "mul_": lambda a, b: a.mul_(2),
    "add_": lambda a, b: a.add_(b.flatten()[0].real.clone()),
    "neg_ and add_": lambda a, b: a.neg_().add_(1),
    "copy_": lambda a, b: a.copy_(a.flip(0) + 1),
    "set a row": lambda a, b: a.__setitem__(0, 3),
    "index_put_": lambda a, b: a.index_put_((torch.tensor([0]),), a[-1] + 1),
    "out": lambda a, b: torch.add(a.clone(), 2, out=a),
    "foreach": lambda a, b: torch._foreach_add_([a, a[:1]], 1.0),
}


def whole_numbers(*shape, dtype=torch.float32):
    parts = torch.randint(-3, 4, (2, *shape)).float()
    return torch.complex(*parts) if dtype.is_complex else parts[0].clone()


class Model(nn.Module):
    """Runs `steps`, each a name and the positions of its operands among the values so far."""

    def __init__(self, dtype):
        super().__init__()
        self.steps = []
        self.first, self.middle, self.last = (nn.Linear(4, 4, bias=False).requires_grad_(False) for _ in range(3))
        for weight in self.parameters():
            weight.copy_(whole_numbers(4, 4).sign())
        self.register_buffer("state", whole_numbers(4, 4))
        self.register_buffer("other_state", whole_numbers(4, 4, dtype=dtype))
        self.register_buffer("table", whole_numbers(4, 4))

    def forward(self, x, z, grid_thw):
        before = [self.state.clone(), self.other_state.clone()]
        values = [x, z, self.state, self.other_state, self.table * grid_thw[0, 1], self.first(x)]
        for name, a, b in self.steps:
            if name in WRITES:
                WRITES[name](values[a], values[b])
            else:
                values.append((MAKERS | COMPLEX_MAKERS)[name](values[a], self))
        return [*before, self.last(values[5]), *values[4:]]


def snapshot(tensors):
    return [tensor.detach().resolve_conj().resolve_neg().clone() for tensor in tensors]


def draw_model(seed, dtype, args):
    """A step that eager PyTorch refuses is drawn again. Recent values are favoured, so that chains form."""
    chance, model, count = random.Random(seed), Model(dtype), 6
    makers = [*MAKERS, *COMPLEX_MAKERS, *COMPLEX_MAKERS] if dtype.is_complex else list(MAKERS)
    while len(model.steps) < STEPS:
        name = chance.choice(list(WRITES) if chance.random() < 0.4 else makers)
        operand = count - 1 if chance.random() < 0.5 else chance.randrange(count)
        model.steps.append((name, operand, chance.randrange(count)))
        try:
            outputs = copy.deepcopy(model)(*snapshot(args))
            is_valid = outputs[-1].dim() > 0 and outputs[-1].numel() > 0
        except (RuntimeError, IndexError, ValueError, AssertionError):
            is_valid = False
        if is_valid:
            count += name not in WRITES
        else:
            model.steps.pop()
    return model


def observe(function, calls):
    """After each call: the outputs, the two inputs that may be written, and the buffers where they can be seen."""
    seen = []
    for args in map(snapshot, calls):
        with torch.no_grad():
            outputs = snapshot(function(*args))
        seen.append({"outputs": outputs, "inputs": args[:2]})
        if isinstance(function, nn.Module):
            seen[-1]["buffers"] = snapshot([function.state, function.other_state])
    return seen


class Case(NamedTuple):
    seed: int
    steps: list
    path: object
    calls: list
    expected: list
    is_complex: bool


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("memory"), []
    for seed in SEEDS:
        torch.manual_seed(seed)
        dtype = torch.complex64 if seed % 2 else torch.float32
        calls = [(whole_numbers(4, 4), whole_numbers(4, 4, dtype=dtype), GRID) for _ in range(2)]
        model = draw_model(seed, dtype, calls[0])
        try:
            path = export(model, snapshot(calls[0]), folder / f"{seed}.pt2")
            expected = observe(torch.export.load(path).module(), calls)
        except Exception as error:  # stock PyTorch cannot export, save or run all that eager PyTorch runs
            print(f"seed {seed} is left out: {str(error)[:200]}")
            continue
        found.append(Case(seed, model.steps, path, calls, expected, dtype.is_complex))
    assert len(found) >= 0.75 * len(SEEDS)
    return found


def run_in_stock(path, calls):
    return observe(torch.export.load(path).module(), calls)


def run_without_grid(path, calls):
    return run_in_stock(path, [args[:2] for args in calls])


def run_in_runtime(path, calls):
    return observe(lowering.runtime.load(path), calls)


def run_on_ranks(path, calls):
    first, second = run_ranks(path, [(tuple(snapshot(args)), {}) for args in calls], imports=[QUANTIZE_OPS])
    torch.testing.assert_close(first, second)
    return [{"outputs": outputs} for outputs in first]


SHARD = "shard:mesh=tp2,plan={plan}"
# The passes, how their output is run, and which programs they get.
PIPELINES = {
    "complex": (["complex"], run_in_stock, "complex"),
    "complex in single": (["complex:truncate_double=true"], run_in_stock, "complex"),
    "functional": (["decompose:to=functional"], run_in_stock, "all"),
    "core": (["decompose:to=core"], run_in_stock, "all"),
    "fold": (["fold:bind=grid_thw"], run_without_grid, "all"),
    "functional fold": (["decompose:to=functional", "fold:bind=grid_thw"], run_without_grid, "real"),
    "vision": (["vision"], run_without_grid, "real"),
    "prune and cast": (["prune", "cast:storage=float16"], run_in_stock, "all"),
    "tune": (["tune"], run_in_stock, "all"),
    "tune for a target": (["tune:target=executorch"], run_in_stock, "real"),
    "qdq": (["qdq:mode=fold", "qdq:mode=restore"], run_in_stock, "real"),
    "offload": (["offload:level=leaf"], run_in_runtime, "all"),
    "functional offload": (["decompose:to=functional", "offload:level=leaf"], run_in_runtime, "real"),
    "shard": ([SHARD], run_in_stock, "real"),
    "partition": ([SHARD, "partition"], run_on_ranks, "real"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_outputs_inputs_and_buffers_are_those_of_stock_over_two_calls(name, cases, tmp_path):
    passes, run, programs = PIPELINES[name]
    plan = tmp_path / "plan.toml"
    plan.write_text('"first.weight" = ["tp", ""]\n"last.weight" = ["", "tp"]\n')
    convert = as_pairs if name.startswith("complex") else lambda tree: tree
    chosen = [case for case in cases if programs in ("all", "complex" if case.is_complex else "real")]
    refused, wrong = [], []
    for case in chosen:
        output = tmp_path / (f"{case.seed}" if run in (run_in_runtime, run_on_ranks) else f"{case.seed}.pt2")
        try:
            lower(case.path, output, *(text.format(plan=plan) for text in passes))
        except CannotLower as error:
            refused.append(f"seed {case.seed}: {error}")
            continue
        try:
            seen = run(output, convert(case.calls))
            expected = [{key: call[key] for key in seen[0]} for call in convert(case.expected)]
            torch.testing.assert_close(seen, expected, rtol=0, atol=1e-3, check_dtype=name != "complex in single")
        except Exception as error:
            wrong.append(f"seed {case.seed}, {case.steps}: {error}")
    print(f"{len(refused)} of {len(chosen)} refused", *refused, sep="\n")
    assert not wrong, "\n\n".join(wrong)
    assert len(refused) <= len(chosen) / 4, "\n\n".join(refused)
