"""The size expressions and guards that PyTorch prints are read, and text that it would execute is not."""

from collections import defaultdict
from dataclasses import dataclass

import pytest
import sympy
import torch
from torch.export import Dim
from torch.utils._sympy import functions

import lowering
from lowering.errors import BadInput
from lowering.ir import expressions, guards, signature
from lowering.ir.types import DType, TensorType
from tests.judge import judge_module
from tests.programs import Function, document, export, lower

S = sympy.Symbol("s1", integer=True, positive=True)
CHOICE = sympy.Piecewise((S, S > 4), (2 * S, True))


@pytest.mark.parametrize(
    "expression",
    [
        sympy.Piecewise((S + 1, CHOICE > 6), (CHOICE, True)),
        sympy.Piecewise((1, sympy.Xor(S > 2, S > 5)), (0, True)),
        sympy.Piecewise((0, sympy.Eq(S, 3)), (functions.FloorDiv(12, S - 3), True)),
        sympy.ITE(S > 4, S > 6, S < 2),
    ],
    ids=str,
)
def test_a_choice_has_the_value_that_sympy_gives_it(expression):
    tree = expressions.parse(sympy.srepr(expression))
    assert expressions.parse(expressions.source(tree)) == tree
    for size in range(1, 9):
        assert expressions.evaluate(tree, {"s1": size}) == expression.subs(S, size)


def test_a_function_that_stock_pytorch_saved_again_by_its_name_is_read():
    text = sympy.srepr(sympy.sympify(sympy.srepr(functions.OpaqueUnaryFn_sqrt(S))))
    assert text.startswith("Function(") and expressions.evaluate(expressions.parse(text), {"s1": 9}) == 3
    with pytest.raises(BadInput):
        expressions.parse(text.replace("OpaqueUnaryFn_sqrt", "eval"))


def test_nested_sym_ite_is_lowered(tmp_path):
    def pad(x):
        n = x.shape[0]
        inner = torch.sym_ite(n > 4, n + 1, 2 * n)
        outer = torch.sym_ite(inner > 6, inner + n, n + 2)
        return (x * 1j).imag.sum() * outer, (x * 1j * outer).imag

    path = export(pad, (torch.ones(7),), tmp_path / "in.pt2", dynamic=[{0: Dim.AUTO}])
    assert "ITE(" in str(document(path))
    lower(path, tmp_path / "out.pt2", "complex", "decompose:to=core", "fold", "prune", verify=True)
    judge_module(tmp_path / "out.pt2", Function(pad), *((torch.randn(size),) for size in (3, 4, 5, 7)))


@dataclass
class State:
    _h: torch.Tensor


torch.export.register_dataclass(State, serialized_type_name="tests.State")
KEYS = [-1, 0.5, "cam#0", None, "a\\b", "two\nlines", "📷", "x]"]
HOLDERS = {repr(key): (lambda x, key=key: {key: x}, lambda held, key=key: held[key]) for key in KEYS}
HOLDERS["field"] = State, lambda held: held._h
HOLDERS["defaultdict"] = lambda x: defaultdict(list, a=x), lambda held: held["a"]


@pytest.mark.parametrize("name", HOLDERS)
def test_a_guard_may_name_any_literal_key_or_a_private_field(name, tmp_path):
    hold, take = HOLDERS[name]

    class Halves(torch.nn.Module):
        def forward(self, held):
            return take(held) * 2 if take(held).shape[0] % 3 == 1 else take(held)

    x, shapes = torch.ones(4), torch.export.ShapesCollection()
    shapes[x] = {0: Dim.AUTO}
    path = export(Halves(), (hold(x),), tmp_path / "in.pt2", dynamic=shapes.dynamic_shapes(Halves(), (hold(x),)))
    lower(path, tmp_path / "out.pt2", "prune", verify=True)
    program = lowering.load(tmp_path / "out.pt2")
    for size in (7, 8):
        failed = signature.failed_guards(program, {program.user_inputs[0]: TensorType.dense(DType.float32, [size])})
        assert bool(failed) == (size == 8)
    if name not in ("field", "defaultdict"):  # their samples are pickles that stock PyTorch hesitates over
        stock = torch.export.load(tmp_path / "out.pt2").module()
        torch.testing.assert_close(stock(hold(torch.ones(7))), torch.full([7], 2.0))
        with pytest.raises(AssertionError, match="Guard failed"):
            stock(hold(torch.ones(8)))
    lower(path, tmp_path / "stages", "offload:level=leaf", verify=True)


@pytest.mark.parametrize(
    "guard",
    [
        "L['x'].__class__ == 1",
        "L['x']._＿class__ == 1",
        "L['x']._h() == 1",
        "L['x'][open('f')] == 1",
        "L['x'][-open('f')] == 1",
        "L['x'][f'{open()}'] == 1",
        "L['x']['a'] == 1 # '",
        "L['x'] == 1 # ['a']",
        "L['x']['a' 'b'] == 1",
        "L['x']['\"+open()+\"'] == 1",
        r"L['x']['\x22+open()+\x22'] == 1",
        r"L['x']['+open(\'f\')+'] == 1",
        "L['x']['''+open('f')+'''] == 1",  # printed anew, it has double quotes
        "L['x']['a\nb'] == 1",
    ],
)
def test_a_guard_that_could_run_code_is_refused(guard):
    with pytest.raises(BadInput, match="is not allowed"):
        guards.parse(guard)
