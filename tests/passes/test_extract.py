"""A part is judged by stock PyTorch, against the eager module that it was cut from."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import fixtures
import lowering
from lowering.errors import BadInput, CannotLower
from tests.judge import Rejected, judge, judge_module, run_stock
from tests.programs import export, lower, ops_of

pytestmark = pytest.mark.usefixtures("empty_folder")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, gate):
        hidden = self.up(x).relu()
        return x + self.down(hidden).view(x.shape[0], -1, 4) * gate, hidden.sum(-1)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(3, 4), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        x, total = self.embed(x), 0
        gate = x.sigmoid()
        for layer in self.layers:
            x, extra = layer(x, gate)
            total = total + extra
        return x, total


def flowing_into(module, model, *args):
    seen = []
    hook = module.register_forward_pre_hook(lambda _, inputs: seen.append(tuple(x.clone() for x in inputs)))
    with torch.no_grad():
        model(*args)
    hook.remove()
    return seen


def samples_of(path):
    return torch.export.load(path).example_inputs[0]


def test_a_module_has_its_own_weights_true_samples_and_dynamic_sizes():
    model, x = Stack(), torch.randn(2, 5, 3)
    export(model, [x], "in.pt2", dynamic=[{0: Dim("batch", max=9), 1: Dim("length", max=20)}])
    lower("in.pt2", "out.pt2", "extract:module=layers.1", verify=True)
    assert {name.rpartition(".")[0] for name in torch.export.load("out.pt2").state_dict} == {
        "layers.1.up",
        "layers.1.down",
    }
    torch.testing.assert_close(samples_of("out.pt2"), flowing_into(model.layers[1], model, x)[0])
    judge_module("out.pt2", model.layers[1], samples_of("out.pt2"), (torch.randn(3, 7, 4), torch.randn(3, 7, 4)))
    with pytest.raises(Rejected):
        run_stock("out.pt2", [((torch.randn(10, 7, 4), torch.randn(10, 7, 4)), {})])


def test_given_inputs_take_the_place_of_the_samples():
    model, other = Stack(), torch.randn(4, 5, 3)
    export(model, [torch.randn(2, 5, 3)], "in.pt2", dynamic=[{0: Dim.DYNAMIC}])
    save_file({"x": other}, "x.safetensors")
    lower("in.pt2", "out.pt2", "extract:module=layers.2,inputs=x.safetensors")
    torch.testing.assert_close(samples_of("out.pt2"), flowing_into(model.layers[2], model, other)[0])
    judge_module("out.pt2", model.layers[2], samples_of("out.pt2"))


def test_the_nodes_between_two_values_or_modules():
    model, x = Stack(), torch.randn(2, 5, 3)
    export(model, [x], "in.pt2")
    lower("in.pt2", "values.pt2", "extract:from=linear_1,to=linear_2")
    hidden = torch.randn(2, 5, 8)
    judge("values.pt2", [((hidden,), {})], [model.layers[0].down(hidden.relu())])
    lower("in.pt2", "head.pt2", "extract:to=embed")
    judge_module("head.pt2", model.embed, (x,))
    lower("in.pt2", "modules.pt2", "extract:from=layers.1.up,to=layers.1.down")
    judge(
        "modules.pt2",
        [((hidden[..., :4].clone(),), {})],
        [model.layers[1].down(model.layers[1].up(hidden[..., :4]).relu())],
    )


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total[:2].add_(x[:2])
        return x * self.total


@pytest.mark.parametrize("decompose", [False, True])
def test_state_stays_state(decompose):
    export(nn.Sequential(nn.Tanh(), Cached(), nn.Linear(4, 2)), [torch.randn(4)], "in.pt2", decompose=decompose)
    first = torch.export.load("in.pt2").state_dict["1.total"]
    lower("in.pt2", "out.pt2", "extract:module=1")
    eager = Cached()
    eager.total.copy_(first)
    judge_module("out.pt2", eager, (torch.randn(4),), (torch.randn(4),))


def test_a_later_call_of_a_shared_module_starts_from_what_the_first_wrote():
    shared, x = Cached(), torch.randn(4)
    export(nn.Sequential(shared, nn.Tanh(), shared), [x], "in.pt2")
    eager = Cached()
    eager.total.copy_(next(iter(torch.export.load("in.pt2").state_dict.values())))
    second = eager(x).tanh()
    report = lower("in.pt2", "out.pt2", "extract:from=tanh")
    assert not report.passes[0].changes.warnings
    judge_module("out.pt2", eager, (second,))


def test_calls_are_counted():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            return self.layer(self.layer(x).sin())

    model, x = Twice(), torch.randn(3)
    export(model, [x], "in.pt2")
    report = lower("in.pt2", "out.pt2", "extract:module=layer,call=2")
    assert report.passes[0].changes.warnings == ["layer runs 2 times, and this is call 2"]
    torch.testing.assert_close(samples_of("out.pt2"), flowing_into(model.layer, model, x)[1])
    with pytest.raises(BadInput, match="no call 3"):
        lower("in.pt2", "out.pt2", "extract:module=layer,call=3")


def test_merged_and_data_dependent_sizes_stay_dynamic():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.chosen = nn.Linear(3, 3), nn.Linear(3, 2)

        def forward(self, x):
            rows = self.rows(x.flatten(0, 1))
            return self.chosen(rows[rows[:, 0] > rows[:, 0].median()])

    model = Model()
    export(model, [torch.randn(2, 5, 3)], "in.pt2", dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])
    lower("in.pt2", "chosen.pt2", "extract:module=chosen")
    judge_module("chosen.pt2", model.chosen, samples_of("chosen.pt2"), (torch.randn(9, 3),))
    lower("in.pt2", "rows.pt2", "extract:module=rows")
    rows = torch.randn(12, 3)
    judge("rows.pt2", [((3, 4, rows), {})], [model.rows(rows)])


def test_a_guard_goes_with_its_size():
    def model(x):
        return F.silu(x.exp().view(-1, 4).view(-1))

    export(model, [torch.randn(8)], "in.pt2", dynamic=[{0: Dim.AUTO}])
    lower("in.pt2", "out.pt2", "extract:from=exp")
    judge("out.pt2", [((torch.ones(12),), {})], [F.silu(torch.ones(12))])
    with pytest.raises(AssertionError, match="Guard failed"):
        torch.export.load("out.pt2").module()(torch.ones(9))


def test_a_strided_input_is_dense_and_is_not_written():
    def model(x):
        y = x.sin().t()
        y[0] = 1
        return y.t().view(-1)

    export(model, [torch.randn(3, 2)], "in.pt2")
    lower("in.pt2", "out.pt2", "extract:from=t")
    given = torch.zeros(2, 3)
    judge("out.pt2", [((given,), {})], [torch.tensor([1.0, 0] * 3)])
    torch.export.load("out.pt2").module()(given)
    assert not given.any()


def test_a_part_that_shares_written_memory_with_the_rest_is_refused():
    def model(x):
        y = x.sin()
        first, whole = y[:2], y.view(-1)
        return first.mul_(2).sum() + whole

    export(model, [torch.randn(4)], "in.pt2")
    with pytest.raises(CannotLower, match="shares memory with the rest"):
        lower("in.pt2", "out.pt2", "extract:from=slice_1+view")


@pytest.mark.parametrize("name", ["llama4_text_dyn", "q_llama_static"])
def test_a_layer_of_a_real_model_gives_what_flowed_there(name):
    lower(fixtures.path(name), "out.pt2", "extract:module=*.layers.1")
    weights = lowering.load("out.pt2").weights
    assert weights and not [name for name in weights if "layers.0" in name or "embed" in name]
    assert "aten.embedding.default" not in ops_of("out.pt2")
    assert run_stock("out.pt2", [(samples_of("out.pt2"), {})], ["torch.ao.quantization.fx._decomposed"])


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("extract", "either module=PATH"),
        ("extract:module=layer.1", "did you mean layers.1"),
        ("extract:module=up", r"did you mean layers.0.up or \*.up"),
        ("extract:to=sigmiod", "did you mean sigmoid"),
        ("extract:from=linear_3,to=linear_1", "no node leads from linear_3 to linear_1"),
    ],
)
def test_a_mistake_is_named(spelling, message):
    export(Stack(), [torch.randn(2, 5, 3)], "in.pt2")
    with pytest.raises(BadInput, match=message):
        lower("in.pt2", "out.pt2", spelling)
