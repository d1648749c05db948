"""A narrowed program is judged by stock PyTorch, against the float32 model, on other inputs than it learnt from."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fixtures
from fixtures import pretrained
from lowering.errors import CannotLower
from tests.backends import onnx_runner
from tests.judge import run_stock
from tests.programs import command, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")
TEXTS = [
    "Short.",
    "The quick brown fox jumps over the lazy dog, and then takes a long nap in the afternoon sun.",
    "Two",
]


def error_of(got, want):
    return float((got - want).norm() / want.norm())


def run(path, *args):
    return run_stock(path, [(args, {})])[0][0]


def dtypes_of_products(path):
    nodes = torch.export.load(path).graph.nodes
    return [
        node.meta["val"].dtype for node in nodes if str(node.target) in ("aten.linear.default", "aten.matmul.default")
    ]


class Loud(nn.Module):
    """Its residual stream reaches 1e6, and the squares in its norm 1e12."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(32, 64), nn.Linear(64, 32), nn.Linear(32, 8)
        with torch.no_grad():
            self.up.weight *= 2000
            self.down.weight *= 2000

    def forward(self, x):
        x = x + self.down(self.up(x).relu())
        return self.head(x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())


@pytest.mark.parametrize("options", ["to=float16", "islands=false", "to=bfloat16,budget=0.03"])
@torch.no_grad()
def test_large_values_are_rescaled_with_headroom(options):
    model, x = Loud(), torch.randn(6, 32)
    assert not Loud().half()(x.half()).isfinite().all()
    lower(export(model, [x], "in.pt2"), "out.pt2", f"precision:{options}", verify=True)
    assert set(dtypes_of_products("out.pt2")) == {torch.bfloat16 if "bfloat" in options else torch.float16}
    other = torch.randn(6, 32) * 3
    assert error_of(run("out.pt2", other), model(other)) < (0.03 if "bfloat" in options else 0.01)


@torch.no_grad()
def test_given_inputs_teach_it_their_range():
    model, large = Loud(), torch.randn(6, 32) * 1000
    save_file({"x": large}, "large.safetensors")
    lower(export(model, [torch.randn(6, 32)], "in.pt2"), "out.pt2", "precision:inputs=large.safetensors")
    assert error_of(run("out.pt2", large), model(large)) < 0.01


def test_masks_that_add_up_stay_finite():
    lower(fixtures.path("sentinel_mask"), "out.pt2", "precision", verify=True)
    for reference in fixtures.references("sentinel_mask"):
        assert (
            error_of(run("out.pt2", *reference["args"]), torch.utils._pytree.tree_leaves(reference["outputs"])[0])
            < 0.01
        )


class Cancelling(nn.Module):
    """It takes the small difference of two large numbers."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        return self.last((x + 3000.0).sqrt().square() - 3000.0)


@torch.no_grad()
def test_only_what_the_budget_needs_stays_in_float32():
    model, x = Cancelling(), torch.randn(8, 16)
    report = lower(export(model, [torch.randn(8, 16)], "in.pt2"), "out.pt2", "precision", verify=True)
    assert [island["reason"] for island in report.passes[0].changes.data["islands"]] == ["the budget needs it"]
    assert dtypes_of_products("out.pt2") == [torch.float16] * 2
    assert error_of(run("out.pt2", x), model(x)) < 0.01
    with pytest.raises(CannotLower, match="cannot do without float32") as refusal:
        lower("in.pt2", "none.pt2", "precision:islands=false")
    assert "aten.sqrt" in {problem.site.op for problem in refusal.value.problems}


def test_inspect_warns_of_a_constant_that_float16_cannot_hold():
    assert "float16 cannot hold" in command("inspect", fixtures.path("sentinel_mask")).stdout
    assert "float16 cannot hold" not in command("inspect", export(torch.sin, [torch.ones(2)], "in.pt2")).stdout


def test_verify_compares_other_float_dtypes_only_with_a_tolerance():
    x = torch.randn(5)
    export(lambda x: x.sin(), [x], "a.pt2")
    export(lambda x: x.sin().half(), [x], "b.pt2")
    command("verify", "a.pt2", "b.pt2", status=1)
    command("verify", "a.pt2", "b.pt2", "--atol", "1e-3")
    command("verify", "a.pt2", "b.pt2", "--atol", "1e-7", "--rtol", "0", status=1)


@torch.no_grad()
def test_t5_has_room_for_the_large_values_of_a_few_tokens():
    name = "google-t5/t5-small"
    lower(fixtures.path("t5_small"), "out.pt2", "precision")
    args = pretrained.tokenize(name, ["Two", "The dog takes a long nap in the afternoon sun."])
    assert error_of(run("out.pt2", *args), pretrained.Encoder(name).eval()(*args)) < 0.01


@torch.no_grad()
def test_flan_t5_is_right_on_other_padded_text_also_in_onnx_runtime():
    name = "google/flan-t5-small"
    report = lower(fixtures.path("flan_t5_small"), "out.pt2", "precision")
    assert report.passes[0].changes.data["share"] >= 0.85
    args = pretrained.tokenize(name, TEXTS)
    want = pretrained.Encoder(name).eval()(*args)
    assert error_of(run("out.pt2", *args), want) < 0.01
    assert error_of(onnx_runner("out.pt2")(*args)[0], want) < 0.01
