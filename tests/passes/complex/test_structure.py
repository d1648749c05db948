"""Signatures, subgraphs, options and refusals."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import lowering
from tests.judge import as_pairs, judge, run_stock
from tests.passes.complex.checks import assert_real, check, complex_ops, values, z
from tests.programs import Function, command, export, lower


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Linear(3, 3, dtype=torch.complex64) for _ in range(2))
        self.second.weight = self.first.weight
        self.register_buffer("strided", z(6, 3).t()[:, 1:4], persistent=False)
        self.constant = z(3)

    def forward(self, x):
        return self.second(self.first(x)) @ self.strided + self.constant * torch.tensor([1j, 2, 3 - 1j])


def test_inputs_outputs_and_weights_gain_a_last_axis(tmp_path):
    report = check(tmp_path, Weights(), (z(2, 3),), (z(5, 3),), dynamic=[{0: Dim.DYNAMIC}])
    assert report.after.weights["first.weight"] == report.after.weights["strided"] == "float32[3, 3, 2]"
    assert report.after.weight_bytes == report.before.weight_bytes
    program = torch.export.load(tmp_path / "out.pt2")
    assert program.module()(*program.example_inputs[0]).shape == (2, 3, 2)


def test_io_keep_converts_only_at_the_edge(tmp_path):
    def mix(a, b):
        return a * b, a, a.abs(), a.conj()

    check(
        tmp_path, mix, (z(2, 3), z(3)), (z(4, 3).conj(), z(3)), spec="complex:io=keep", dynamic=[{0: Dim.DYNAMIC}, None]
    )
    edge = {"aten.resolve_conj", "aten.view_as_real", "aten.view_as_complex", "aten.sym_size"}
    assert set(complex_ops(tmp_path / "out.pt2")) <= edge


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("spec", ["complex", "complex:io=keep"])
def test_a_complex_state_carries_from_call_to_call(tmp_path, decompose, spec):
    def step(self, x):
        before = self.state.clone()
        self.state.mul_(0.5j).add_(x)
        return before, self.state * 1

    source = export(Function(step, state=torch.ones(3) + 0j), [z(3)], tmp_path / "in.pt2", decompose=decompose)
    assert lower(source, tmp_path / "out.pt2", spec, verify=True).verification
    eager, inputs = Function(step, state=torch.ones(3) + 0j), [z(3) for _ in range(3)]
    convert = as_pairs if spec == "complex" else lambda tree: tree
    judge(tmp_path / "out.pt2", [(convert((x,)), {}) for x in inputs], [convert(eager(x)) for x in inputs])


def test_an_output_does_not_become_a_view_of_an_input():
    exported = torch.export.export(Function(lambda a, b: torch.complex(a, b).real), (torch.ones(3), torch.ones(3)))
    a = torch.ones(3)
    lowering.lower(exported, "complex").module()(a, torch.ones(3)).zero_()
    assert a.sum() == 3


def test_a_live_program_may_hold_a_conjugated_weight():
    model, x = Function(lambda self, x: x * self.table, table=z(3).conj()), z(3)
    lowered = lowering.lower(torch.export.export(model, (x,)), "complex")
    torch.testing.assert_close(lowered.module()(as_pairs(x)), as_pairs(model(x)))


def in_cond(x, w):
    y = torch.fft.fftshift(x) * w
    return torch.cond(
        y.real.sum() > 0, lambda y, w: (y * w.conj(), y.abs()), lambda y, w: (y.clone(), (y * w).imag + 1), (y, w)
    )


def in_while_loop(x, w):
    def body(count, y):
        return count + 1, (y * w + 1j).clone()

    return while_loop(lambda count, y: (count < 3) & (y.abs().sum() < 1e3), body, (torch.tensor(0), x))[1]


def in_map(x, w):
    return map_rows(lambda row, w: (row * w).exp(), x, w)


def in_scan(x, w):
    return scan(lambda carry, row: (carry * w + row, carry.conj() * row), w.clone(), x)


def in_no_grad(x, w):
    y = x.t() * 2
    with torch.no_grad():
        y[0] *= 1j
        angles = torch.polar(w.abs(), w.real)
    return y.t() * angles


def in_autocast(x, w):
    with torch.autocast("cpu", enabled=False):
        y = torch.view_as_real(x * w).sum(-1)
    return y


@pytest.mark.parametrize("function", [in_cond, in_while_loop, in_map, in_scan, in_no_grad, in_autocast])
@pytest.mark.parametrize("dynamic", [None, [{0: Dim.DYNAMIC}, None]])
def test_subgraphs_are_lowered(tmp_path, function, dynamic):
    x, w = z(4, 3), z(3)
    check(tmp_path, function, (x, w), (-x, w), (z(6 if dynamic else 4, 3), w), dynamic=dynamic)
    assert len(lowering.load(tmp_path / "out.pt2").graph.graphs()) > 1


def test_autocast_does_not_lower_the_precision_of_a_complex_product(tmp_path):
    def mixed(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            half = w.real @ w.imag
            return x @ w, half, torch.polar(half, half) @ w

    check(tmp_path, mixed, (z(4, 8), z(8, 8)), (z(4, 8), z(8, 8)))


def test_data_dependent_sizes_stay_so(tmp_path):
    def pick(x):
        chosen = x[x.real > 0] * 2j
        return chosen, chosen.new_ones(chosen.shape[0]) + x.masked_select(x.imag > 0).sum()

    check(tmp_path, pick, (z(8),), (z(8),))


def doubles(self, x, y):
    rotated = torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * self.table
    return torch.view_as_real(rotated).flatten(-2).float(), y * rotated


def test_complex128_becomes_float64(tmp_path):
    calls = [(torch.randn(3, 8), z(4, dtype=torch.complex128)) for _ in range(2)]
    report = check(tmp_path, Function(doubles, table=z(3, 4, dtype=torch.complex128)), *calls, atol=1e-12, rtol=1e-12)
    assert report.after.weights == {"table": "float64[3, 4, 2]"}


def test_truncate_double_leaves_no_double(tmp_path):
    model = Function(doubles, table=z(4, 3, dtype=torch.complex128).t())
    x, y = torch.randn(3, 8), z(4, dtype=torch.complex128)
    source = export(model, [x, y], tmp_path / "in.pt2")
    assert lower(source, tmp_path / "out.pt2", "complex:truncate_double=true", verify=True).verification
    assert {str(value.tensor.dtype) for value in values(tmp_path / "out.pt2")} == {"float32"}
    judge(tmp_path / "out.pt2", [((x, as_pairs(y).float()), {})], [[out.float() for out in as_pairs(model(x, y))]])
    check(tmp_path, model, (x, y), spec="complex:truncate_double=true,io=keep")


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x * 2).abs().sum() + torch.linalg.svdvals(x.conj()).sum()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.spectrum = nn.Linear(3, 3, dtype=torch.complex64), Spectrum()

    def forward(self, x):
        return self.spectrum(self.mix(x).exp()) * x


def test_every_op_without_a_rule_is_named_and_nothing_is_written(tmp_path):
    source = export(Model(), [z(3, 3)], tmp_path / "in.pt2")
    message = command("run", source, "-o", tmp_path / "out.pt2", "-p", "complex", status=3).stderr
    for text in ("aten.linalg_eigvals", "aten.linalg_svdvals", "in spectrum", "test_structure.py:", "unsupported=keep"):
        assert text in message
    assert list(tmp_path.iterdir()) == [source]


def test_unsupported_keep_lowers_around_them(tmp_path):
    report = check(tmp_path, Model(), (z(3, 3),), (z(3, 3),), spec="complex:unsupported=keep", rtol=1e-4)
    assert [left.site.op for left in report.passes[0].changes.left] == ["aten.linalg_eigvals", "aten.linalg_svdvals"]
    edge = {"aten.resolve_conj", "aten.view_as_real", "aten.view_as_complex"}
    assert set(complex_ops(tmp_path / "out.pt2")) - edge == {"aten.linalg_eigvals", "aten.linalg_svdvals"}


def test_a_selector_leaves_other_modules_complex(tmp_path):
    check(tmp_path, Model(), (z(3, 3),), (z(3, 3),), spec="complex:only=mix", rtol=1e-4)
    left = complex_ops(tmp_path / "out.pt2")
    assert "aten.exp" in left and "aten.linear" not in left


def test_a_real_operand_costs_half_the_products_and_an_unread_part_none(tmp_path):
    report = check(tmp_path, lambda x, w: x.to(torch.complex64) @ w, (torch.randn(2, 3), z(3, 3)))
    assert report.after.ops["aten.matmul.default"] == 2
    report = check(tmp_path, lambda x, w: (x @ w).real, (z(2, 3), z(3, 3)))
    assert report.after.ops["aten.matmul.default"] == 2


def test_new_nodes_keep_the_module_and_source_line(tmp_path):
    check(tmp_path, Weights(), (z(2, 3),))
    products = [node.site for node in lowering.load(tmp_path / "out.pt2").graph if node.packet == "aten.linear"]
    assert [site.module for site in products] == ["first"] * 4 + ["second"] * 4
    assert all(site.line.startswith("test_structure.py:") for site in products)


def test_a_preserved_call_signature_still_unflattens(tmp_path):
    model, x = Weights(), z(2, 3)
    torch.export.save(torch.export.export(model, (x,), preserve_module_call_signature=("first",)), tmp_path / "in.pt2")
    lower(tmp_path / "in.pt2", tmp_path / "out.pt2", "complex")
    assert_real(tmp_path / "out.pt2")
    ((output,),) = run_stock(tmp_path / "out.pt2", [((as_pairs(x),), {})])
    torch.testing.assert_close(output, as_pairs(model(x)))
    torch.testing.assert_close(torch.export.unflatten(torch.export.load(tmp_path / "out.pt2"))(as_pairs(x)), output)


def test_a_dynamic_size_can_be_chunked(tmp_path):
    def halves(x):
        return *x.chunk(2), *(x * 2j).chunk(2)

    check(tmp_path, halves, (z(6, 3),), (z(9, 3),), dynamic=[{0: torch.export.Dim.AUTO}])


def test_regions_that_start_at_each_blocks_own_weight_are_one_row(tmp_path):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mixer, self.out = torch.nn.Parameter(z(4)), torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.out((x * self.mixer).abs())

    model = torch.nn.Sequential()
    model.layers = torch.nn.Sequential(Block(), Block(), Block())
    changes = check(tmp_path, model, (torch.randn(2, 4),)).passes[0].changes
    assert [region["sources"] for region in changes.data["regions"]] == [[f"layers.{n}.mixer"] for n in range(3)]
    assert list(changes.tables[0].rows) == [("layers.* (the same in 3 blocks)", 2, "mixer", "abs")]
