"""What the passes share about inputs: which of them a call changes, and what they are called."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from safetensors.torch import save_file

import lowering
from tests.judge import judge, judge_module, run_stock
from tests.programs import Function, export, lower

quantized = torch.ops.quantized_decomposed


def reads_around_a_write(self, x):
    before = self.view * 2
    self.base.mul_(torch.complex(x, x))
    return torch.view_as_real(before + self.view * 2)


def with_tied_buffers(dtype):
    base = torch.ones(3, dtype=dtype)
    return Function(reads_around_a_write, base=base, view=base.view(1, 3))


def test_a_complex_buffer_sees_a_write_to_one_that_shares_its_memory(tmp_path):
    x = torch.full((3,), 2.0)
    lower(export(with_tied_buffers(torch.complex64), (x,), tmp_path / "in.pt2"), tmp_path / "out.pt2", "complex")
    judge_module(tmp_path / "out.pt2", with_tied_buffers(torch.complex64), (x,), (x,))


def test_truncation_refuses_to_part_written_buffers(tmp_path):
    source = export(with_tied_buffers(torch.complex128), (torch.ones(3),), tmp_path / "in.pt2")
    with pytest.raises(lowering.CannotLower, match="base and view: they share memory"):
        lower(source, tmp_path / "out.pt2", "complex:truncate_double")


@pytest.mark.parametrize("decompose", [False, True])
def test_a_scale_that_a_call_updates_is_not_recorded_as_a_number(decompose):
    def model(self, x):
        settings = (self.scale, self.zero, -128, 127, torch.int8)
        y = quantized.dequantize_per_tensor.tensor(quantized.quantize_per_tensor.tensor(x, *settings), *settings)
        self.scale.mul_(2)
        return y.sin()

    program = torch.export.export(Function(model, scale=torch.tensor(0.5), zero=torch.tensor(0)), (torch.ones(3),))
    program = lowering.lower(program.run_decompositions({}) if decompose else program, "qdq")
    (sine,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    params = lowering.qparams(program, sine).inputs["self"].params
    assert isinstance(params.scale, torch.fx.Node) and params.zero_point == 0


@pytest.mark.parametrize("name", ["pair_1", "pair.1", "pair[1]"])
def test_fold_and_verify_know_an_input_by_the_same_names(name, tmp_path):
    class Product(torch.nn.Module):
        def forward(self, pair):
            return pair[0] * pair[1]

    source = export(Product(), ((torch.ones(3), torch.ones(3)),), tmp_path / "in.pt2")
    save_file({name: torch.arange(3.0)}, file := tmp_path / "inputs.safetensors")
    assert lower(source, tmp_path / "out.pt2", f"fold:inputs={file}", verify=True, inputs=file).verification
    judge_module(tmp_path / "out.pt2", lambda pair: pair[0] * torch.arange(3.0), ((torch.randn(3),),))


def test_cast_leaves_a_weight_that_is_written_through_a_view_of_its_memory(tmp_path):
    class Drifting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(16, 16).requires_grad_(False)
            self.register_buffer("row", self.layer.weight.detach()[0])

        def forward(self, x):
            self.row.add_(1)
            return self.layer(x)

    x = torch.randn(2, 16)
    source = export(Drifting(), (x,), tmp_path / "in.pt2")
    (left,) = lower(source, tmp_path / "out.pt2", "cast").passes[0].changes.left
    assert left.reason == "layer.weight stays float32: the program writes to it"
    judge(tmp_path / "out.pt2", calls := [((x,), {})] * 2, run_stock(source, calls))
