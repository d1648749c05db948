import subprocess
import sys

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import fixtures
from tests.backends import executorch_runner, onnx_runner
from tests.judge import as_pairs, judge_fixture
from tests.passes.complex.checks import assert_real, check
from tests.programs import Function, export, lower

MODELS = ["llama4_text", "llama4_text_dyn", "llama4_text_bf16", "llama4_vision", "lumina_next", "qwenimage", "zimage"]


@pytest.mark.parametrize("name", MODELS)
def test_a_rotary_model_matches_the_eager_one(name, tmp_path):
    assert lower(fixtures.path(name), tmp_path / "out.pt2", "complex", verify=True).verification
    assert_real(tmp_path / "out.pt2")
    judge_fixture(
        tmp_path / "out.pt2", name, convert=as_pairs, **({} if "bf16" in name else {"atol": 1e-5, "rtol": 1e-5})
    )


@pytest.mark.parametrize("name", ["llama4_text", "lumina_next", "qwenimage", "zimage"])
@pytest.mark.sweep
def test_a_rotary_model_runs_in_onnx_runtime(name, tmp_path):
    lower(fixtures.path(name), tmp_path / "out.pt2", "complex")
    call = fixtures.references(name)[-1]
    inputs = [leaf for leaf in pytree.tree_leaves(as_pairs((call["args"], call["kwargs"]))) if torch.is_tensor(leaf)]
    outputs = onnx_runner(tmp_path / "out.pt2")(*inputs)
    torch.testing.assert_close(outputs, pytree.tree_leaves(call["outputs"]), atol=1e-4, rtol=1e-4)


def test_a_model_output_is_lowered_without_transformers(tmp_path):
    source, lowered = fixtures.path("llama4_text_modeloutput"), tmp_path / "out.pt2"
    script = "import sys; sys.modules['transformers'] = None; from lower_model_cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "run", source, "-o", lowered, "-p", "complex", "--verify"], check=True
    )
    assert_real(lowered)
    judge_fixture(lowered, "llama4_text_modeloutput", imports=["transformers.modeling_outputs"], atol=1e-5, rtol=1e-5)


def table(length, width=4):
    return torch.polar(torch.ones(length, width), torch.randn(length, width))


def rotate(x, angles):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * angles).flatten(-2).type_as(x)


@pytest.mark.parametrize("decompose", [False, True])
class TestCasesThatBrokeOtherTools:
    def test_a_float_literal_next_to_a_complex_product(self, tmp_path, decompose):
        model = Function(
            lambda self, x: rotate(x, self.table * 0.5) * 1.25 + rotate(x * 2.0, 3 * self.table), table=table(5)
        )
        check(tmp_path, model, (torch.randn(2, 5, 8),), (torch.randn(2, 5, 8),), decompose=decompose)

    def test_one_table_for_q_and_k_in_many_layers(self, tmp_path, decompose):
        def layers(self, q, k):
            for _ in range(4):
                q, k = rotate(q, self.table) + k, rotate(k, self.table)
            return q, k

        calls = [(torch.randn(5, 8), torch.randn(5, 8)) for _ in range(2)]
        report = check(tmp_path, Function(layers, table=table(5)), *calls, decompose=decompose)
        assert report.passes[0].changes.counts["regions"] == 1
        assert report.after.weights == {"table": "float32[5, 4, 2]"}
        assert report.after.ops["aten.select.int"] == 2 + 8 * 2, "the table is taken apart once"

    def test_a_table_sliced_by_a_dynamic_length(self, tmp_path, decompose):
        model = Function(lambda self, x: rotate(x, self.table[: x.shape[1]].unsqueeze(0)), table=table(32))
        calls = [(torch.randn(batch, length, 8),) for batch, length in [(2, 5), (3, 32), (1, 2)]]
        check(tmp_path, model, *calls, dynamic=[{0: Dim.DYNAMIC, 1: Dim("length", max=32)}], decompose=decompose)

    def test_a_table_repeated_for_the_keys_only(self, tmp_path, decompose):
        def attend(self, q, k):
            angles = self.table.view(1, 5, 4)
            return rotate(q, angles), rotate(k, angles.repeat(1, k.shape[1] // q.shape[1], 1))

        calls = [(torch.randn(2, 5, 8), torch.randn(2, 15, 8)) for _ in range(2)]
        check(tmp_path, Function(attend, table=table(5)), *calls, decompose=decompose)

    def test_a_view_after_a_rewritten_value(self, tmp_path, decompose):
        def attend(self, x):
            rotated = rotate(x.transpose(1, 2), self.table) + 1  # keeps the transposed strides
            return rotated.transpose(1, 2).view(2, 5, 24)

        calls = [(torch.randn(2, 5, 3, 8),) for _ in range(2)]
        check(tmp_path, Function(attend, table=table(5)), *calls, decompose=decompose)


def test_a_rotary_attention_block_runs_in_executorch(tmp_path):
    def block(self, x):
        q, k, v = (x @ self.weight).view(2, 5, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(rotate(q, self.table), rotate(k, self.table), v)
        return mixed.transpose(1, 2).reshape(2, 5, 16)

    model, x = Function(block, table=table(5), weight=torch.randn(16, 48) / 4), torch.randn(2, 5, 16)
    lower(export(model, [torch.randn(2, 5, 16)], tmp_path / "in.pt2"), tmp_path / "out.pt2", "complex")
    torch.testing.assert_close(executorch_runner(tmp_path / "out.pt2")(x), [model(x)])
