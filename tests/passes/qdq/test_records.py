"""The right parameters, written out."""

import pytest
import torch
from torch.export import Dim

import fixtures
import lowering
from tests.passes.qdq.models import (
    INT8,
    affine,
    dequantize,
    dynamic,
    float8,
    ops,
    pair,
    per_channel,
    per_token,
    quantize,
)
from tests.passes.qdq.truth import assert_records_are_true, calls
from tests.programs import Function, lower

SCALES = torch.tensor([1, 2, 3, 4, 5, 6]) / 64


def named(program, name):
    return lowering.qparams(program, next(node for node in calls(program) if node.name == name))


def outputs(program):
    return [lowering.qparams(program, node) for node in program.graph.output_node().args[0]]


def route(operand):
    return operand.source.name, [step.scale for step in operand.chain], operand.requantize


@pytest.fixture(scope="module", params=["annotate", "fold"])
def chains(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("chains") / "out.pt2"
    lower(fixtures.path("q_chains"), path, f"qdq:mode={request.param}")
    return torch.export.load(path)


def branch(chains, position):
    """What the `neg` at the end of a branch reads."""
    return outputs(chains)[position].inputs.get("self")


def test_each_result_of_a_split_has_its_own_parameters(chains):
    top, bottom = named(chains, "split").outputs
    assert (top.dtype, top.scale, top.zero_point, top.quant_min, top.quant_max) == (torch.int8, 0.02, 0, -128, 127)
    assert (bottom.scale, bottom.granularity, bottom.axis) == (0.3, "tensor", None)
    assert [named(chains, name).output.scale for name in ("getitem", "getitem_1")] == [0.02, 0.3]
    assert [route(branch(chains, at)) for at in (0, 1)] == [("getitem", [0.02], False), ("getitem_1", [0.3], False)]
    with pytest.raises(ValueError, match="several results"):
        named(chains, "split").output  # noqa: B018


def test_a_cat_of_unequal_scales_has_none(chains):
    cat = named(chains, "cat")
    assert {key: operand.params.scale for key, operand in cat.inputs.items()} == {"tensors[0]": 0.02, "tensors[1]": 0.3}
    assert (cat.output, branch(chains, 2)) == (None, None)


def test_the_channel_axis_follows_a_permute(chains):
    assert (named(chains, "sin").output.axis, named(chains, "permute").output.axis) == (0, 1)
    read = branch(chains, 3).params
    assert read.axis == 1
    assert read.scale.equal(torch.tensor([0.01, 0.02, 0.05, 0.2]))
    assert read.zero_point.tolist() == [0] * 4


def test_only_the_branch_that_is_requantized_says_so(chains):
    assert named(chains, "tanh").output.scale == 0.01
    assert route(branch(chains, 4)) == ("tanh", [0.01, 0.3], True)
    assert list(outputs(chains)[4].requantize) == ["self"]
    assert route(named(chains, "view").inputs["self"]) == ("tanh", [0.01], False)
    assert (branch(chains, 5).params.scale, outputs(chains)[5].requantize) == (0.01, {})


def test_the_second_of_two_sibling_quantizers_starts_from_the_float_value(chains):
    assert named(chains, "cos").output.scale == 0.01
    assert [route(branch(chains, at)) for at in (6, 7)] == [("cos", [0.01], False), ("cos", [0.3], True)]


def test_a_consumer_of_the_float_value_stays_float(chains):
    assert [route(branch(chains, at)) for at in (8, 9)] == [("exp", [0.1], False), ("exp", [], False)]
    assert branch(chains, 9).params is None


def test_a_lossy_middle_step_stays_in_the_chain(chains):
    assert route(branch(chains, 10)) == ("add", [0.02, 0.5, 0.02], True)


def test_a_cat_of_int8_inputs_keeps_its_int16_output(lowered, x):
    def model(x):
        return pair(torch.cat([pair(x.sin(), 0.02), pair(x.cos(), 0.02)]), 0.001, 7, torch.int16).neg()

    for program in lowered(model, x):
        cat = named(program, "cat")
        assert [(operand.params.dtype, operand.params.scale) for operand in cat.inputs.values()] == [
            (torch.int8, 0.02)
        ] * 2
        out = cat.output
        assert (out.dtype, out.scale, out.zero_point, out.quant_min, out.quant_max) == (
            torch.int16, 0.001, 7, -32768, 32767,
        )  # fmt: skip
        assert named(program, "neg").inputs["self"].params.dtype == torch.int16


def test_two_slices_of_one_tensor_keep_their_own_scales(lowered, x):
    def model(x):
        whole = pair(x.sin(), 0.02)
        return pair(whole[:2], 0.01).neg(), pair(whole[2:], 0.3, 5).neg()

    for program in lowered(model, x):
        slices = [named(program, name) for name in ("slice_1", "slice_2")]
        assert [route(call.inputs["self"]) for call in slices] == [("sin", [0.02], False)] * 2
        assert [(call.output.scale, call.output.zero_point) for call in slices] == [(0.01, 0), (0.3, 5)]
        assert [call.inputs["self"].params.scale for call in outputs(program)] == [0.01, 0.3]


def test_each_argument_of_one_consumer_has_its_own_record(lowered, x):
    for program in lowered(lambda x: pair(x, 0.3) - pair(x, 0.02), x):
        inputs = named(program, "sub").inputs
        assert [route(inputs[key]) for key in ("self", "other")] == [("args_0", [0.3], False), ("args_0", [0.02], True)]


def test_the_channel_axis_and_its_scales_follow_each_move(lowered, x):
    every = [1, 2, 3, 4, 5, 6]
    moves = [
        (lambda y: y.t(), 0, every),
        (lambda y: y.view(2, 2, 6), 2, every),
        (lambda y: y[None].squeeze(0).unsqueeze(1), 2, every),
        (lambda y: y[1], 0, every),
        (lambda y: y[:, 1:5:2], 1, [2, 4]),
        (lambda y: y[:, 2:][:, -2:], 1, [5, 6]),
        (lambda y: y.split([2, 4], 1)[1], 1, [3, 4, 5, 6]),
        (lambda y: y.expand(3, 4, 6).clone(), 2, every),
        (lambda y: torch.cat([y, y[:1]]), 1, every),
        (lambda y: torch.permute_copy(torch.slice_copy(y, 1, 4), [1, 0]), 0, [5, 6]),
    ]

    def model(self, x):
        y = per_channel(x, self.scales, self.zeros, -1)
        stopped = y.view(24), y.view(4, 2, 3), y.view(6, 4), torch.cat([y, y], 1), y.flip(1), y.relu()
        return [move(y).neg() for move, _, _ in moves] + [tensor.neg() for tensor in (y[:, 2], *stopped)]

    for program in lowered(Function(model, scales=SCALES, zeros=torch.arange(1, 7)), x):
        read = [call.inputs.get("self") for call in outputs(program)]
        found = [
            (operand.params.axis, (operand.params.scale * 64).tolist(), operand.params.zero_point.tolist())
            for operand in read[:10]
        ]
        assert found == [(axis, numbers, numbers) for _, axis, numbers in moves]
        assert (read[10].params.granularity, read[10].params.scale, read[10].params.zero_point) == ("tensor", 3 / 64, 3)
        assert read[11:] == [None] * 6


def test_every_family_of_ops_is_read(lowered, x):
    def model(self, x):
        low, high = self.bounds.unbind()
        tensor2 = (self.scale, self.zero, low, high, torch.int8)
        group = (self.grid, self.grid_zeros, *INT8, 3)
        quantized = (
            dynamic(x + 1),
            ops.dequantize_per_tensor.tensor2(ops.quantize_per_tensor.tensor2(x + 2, *tensor2), *tensor2),
            per_token((x + 3).view(2, 2, 6)),
            ops.dequantize_per_channel_group(ops.quantize_per_channel_group(x + 4, *group), *group, torch.float32),
            affine(x + 5, [2, 3], self.grid[:2], self.grid_zeros[:2]),
            float8(x + 6, self.scale),
        )
        return [tensor.neg() for tensor in quantized]

    buffers = {"scale": torch.tensor(0.25), "zero": torch.tensor(3), "bounds": torch.tensor([-100, 100])}
    buffers |= {"grid": torch.rand(4, 2) + 0.1, "grid_zeros": torch.ones(4, 2)}
    for program in lowered(Function(model, **buffers), x):
        read = [call.inputs["self"].params for call in outputs(program)]
        assert [(params.granularity, params.block_size) for params in read] == [
            ("tensor", None), ("tensor", None), ("token", (1, 1, 6)), ("group", (1, 3)), ("block", (2, 3)),
            ("tensor", None),
        ]  # fmt: skip
        assert "choose_qparams" in read[0].scale.args[0].name
        assert (read[1].scale, read[1].zero_point) == (0.25, 3)
        assert read[3].scale.equal(buffers["grid"])
        assert (read[5].dtype, read[5].scale, read[5].quant_max) == (torch.float8_e4m3fn, 0.25, 448)


def test_a_scale_may_be_a_parameter(lowered, x):
    model = Function(lambda self, x: per_channel(x, self.scales, self.zeros, 1).neg(), zeros=torch.arange(6))
    model.scales = torch.nn.Parameter(SCALES, requires_grad=False)
    assert outputs(lowered(model, x)[1])[0].inputs["self"].params.scale.equal(SCALES)


def test_a_dequantize_that_disagrees_is_recorded_and_stops_the_flow(lowered, x):
    for program in lowered(lambda x: dequantize(quantize(x, 0.02), 0.03).t().neg(), x):
        operand = named(program, "t").inputs["self"]
        assert (operand.chain[0].scale, operand.chain[0].dequantize.scale, operand.params.scale) == (0.02, 0.03, 0.03)
        assert operand.requantize
        assert named(program, "t").output is None


def test_inputs_and_outputs_have_records(lowered, x):
    def model(x, codes):
        return pair(pair(x, 0.02), 0.3), quantize(dequantize(codes, 0.5).sin(), 0.01)

    for program in lowered(model, x, x.to(torch.int8)):
        inputs = program.graph.find_nodes(op="placeholder")
        assert [lowering.qparams(program, node).output.scale for node in inputs] == [0.02, 0.5]
        returned = lowering.qparams(program, program.graph.output_node()).inputs
        assert route(returned["0"])[1:] == ([0.02, 0.3], True)
        assert returned["1"].params.scale == 0.01


def test_dynamic_shapes_keep_their_records(lowered):
    def model(self, x):
        by_channel = per_channel(x, self.scales, self.zeros, 2)
        return by_channel.flatten(0, 1)[:, 2:].neg(), per_token(x.sin()).flatten(0, 1).neg(), pair(x.cos(), 0.1)[1:]

    module, sizes = Function(model, scales=SCALES, zeros=torch.arange(6)), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    annotated, folded = lowered(module, torch.randn(3, 5, 6), dynamic=[sizes])
    assert assert_records_are_true(annotated, (torch.randn(7, 2, 6),))["inherited channel"] == 3
    sliced, tokens, last = outputs(folded)
    assert sliced.inputs["self"].params.scale.equal(SCALES[2:])
    assert (tokens.inputs["self"].params.granularity, last.output.scale) == ("token", 0.1)


def test_records_enter_and_leave_subgraphs(lowered, x):
    def model(self, x):
        def taken(y):
            return pair(y.t().sin(), 0.1).t().contiguous()

        def other(y):
            return pair(y.cos(), 0.1).clone()

        chosen = torch.cond(x.abs().sum() > 0, taken, other, (per_channel(x, self.scales, self.zeros, 1),))
        with torch.no_grad():
            inner = pair(chosen.exp(), 0.3)
        return inner.neg()

    for program in lowered(Function(model, scales=SCALES, zeros=torch.arange(6)), x):
        sin = named(program, "sin")
        assert (sin.output.scale, sin.inputs["self"].params.axis) == (0.1, 0)
        assert sin.inputs["self"].params.scale.equal(SCALES)
        assert named(program, "exp").inputs["self"].params.scale == 0.1
        assert outputs(program)[0].inputs["self"].params.scale == 0.3


def test_a_value_that_is_written_in_place_loses_its_parameters(lowered, x):
    def model(x):
        y = pair(x.sin(), 0.1)
        view = y.t()
        before = view.neg()
        y.add_(0.03)
        return before, view.neg()

    before, after = outputs(lowered(model, x)[0])
    assert (before.inputs["self"].params.scale, after.inputs["self"].params) == (0.1, None)
