"""Marks that `lowering.shard_tensor` leaves in a model."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from lowering import BadInput, shard_tensor
from lowering.ir import storage
from tests import judge
from tests.passes.shard.checks import collectives, partition, shard, simulate, split_dims
from tests.passes.shard.ranks import judge_module, run_ranks
from tests.programs import Function, export, lower, ops_of

TP = {"tp": 2}


class Marked(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.side, self.unused = nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 6), nn.Linear(2, 2)

    def forward(self, x):
        hidden = nn.functional.linear(x, shard_tensor(self.up.weight, TP, ["tp", None]), self.up.bias)
        y = self.down(hidden.relu())

        def taken(y, weight):
            return (y @ shard_tensor(weight, TP, [None, "tp"])).sin()

        return torch.cond(x.sum() > 0, taken, lambda y, weight: y.cos(), (y, self.side.weight))


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Marked(), tmp_path_factory.mktemp("marked") / "marked.pt2"
    return model, export(model, (torch.randn(4, 6),), path, dynamic=({0: Dim.DYNAMIC},))


def test_markers_go_even_inside_cond_and_stock_pytorch_loads_the_rest(marked, tmp_path):
    model, source = marked
    assert ops_of(source).count("lowering.shard_tensor.default") == 2
    changes = lower(source, tmp_path / "out.pt2", "shard").passes[0].changes
    assert split_dims(changes) == {"up.weight": 0, "up.bias": 0, "down.weight": 1, "side.weight": 1}
    assert changes.counts["markers"] == 2
    assert not [name for name in storage.load(tmp_path / "out.pt2").weights if name.startswith("unused")]
    judge.judge_module(tmp_path / "out.pt2", model, (torch.rand(4, 6),), (-torch.rand(3, 6),), atol=0, rtol=0)


def test_ranks_take_both_branches_of_a_marked_cond(marked, tmp_path):
    model, source = marked
    partition(source, tmp_path / "ranks", verify=True)
    judge_module(tmp_path / "ranks", model, (torch.rand(4, 6),), (-torch.rand(3, 6),))


def test_a_mark_on_an_input_moves_onto_it(tmp_path):
    source = export(lambda x: shard_tensor(x, TP, [None, "tp"]).exp().sum(1), (torch.randn(3, 4),), tmp_path / "a.pt2")
    changes = shard(source)
    assert list(split_dims(changes).values()) == [1]
    assert collectives(changes) == ["all_reduce"]


def test_a_replicated_mark_flows_back_to_its_producers(tmp_path):
    def function(x):
        return shard_tensor(shard_tensor(x, TP, ["tp", None]).sin().cos(), TP, [None, None]).exp()

    source = export(function, (x := torch.randn(4, 4),), tmp_path / "a.pt2")
    lower(source, tmp_path / "out.pt2", "shard")
    placed = {node.op: node.annotations["shard"]["results"] for node in storage.load(tmp_path / "out.pt2").graph}
    assert placed["aten.sin.default"] == placed["aten.cos.default"] == placed["aten.exp.default"] == [["R"]]
    torch.testing.assert_close(simulate(source, (x,))[0], [function(x)])


def test_constraints_are_met_by_each_kind_of_resharding(tmp_path):
    def function(x, w):
        product = shard_tensor(x, TP, [None, "tp"]) @ w
        rows = shard_tensor(product, TP, ["tp", None]).tanh()
        columns = shard_tensor(rows, TP, [None, "tp"]).cumsum(0)
        return columns, shard_tensor(columns > 0, TP, ["tp", None])

    args = torch.randn(4, 6), torch.randn(6, 8)
    changes = partition(export(function, args, tmp_path / "a.pt2"), tmp_path / "ranks")
    assert collectives(changes) == ["reduce_scatter", "all_to_all", "all_to_all", "all_gather", "all_gather"]
    judge_module(tmp_path / "ranks", function, args)
    judge_module(tmp_path / "ranks", function, args, stock=False)


@pytest.mark.parametrize("stock", [True, False])
def test_lazy_conjugates_and_negations_are_sent_by_value(stock, tmp_path):
    def function(x):
        z = torch.fft.fft(shard_tensor(x, TP, ["tp", None])).conj()
        return z, z.imag, z[:, 1:2].imag

    x = torch.randn(2, 6)
    partition(export(function, (x,), tmp_path / "a.pt2"), tmp_path / "ranks")
    judge_module(tmp_path / "ranks", function, (x,), stock=stock)


def test_marks_that_contradict_each_other_are_both_named(tmp_path):
    def function(x):
        rows = shard_tensor(x, TP, ["tp", None])
        columns = shard_tensor(x, TP, [None, "tp"])
        return rows + columns

    with pytest.raises(BadInput, match="contradict each other on the axis tp") as caught:
        shard(export(function, (torch.randn(4, 4),), tmp_path / "a.pt2"))
    first, second = (problem.reason for problem in caught.value.problems)
    assert "['tp', None]" in first and "[None, 'tp']" in second


def test_a_marker_must_agree_with_the_mesh(marked):
    with pytest.raises(BadInput, match="the axis tp has two sizes"):
        shard(marked[1], "tp4")
    with pytest.raises(BadInput, match="names the axis tp, which the mesh dp2 lacks"):
        shard(marked[1], "dp2")


@pytest.mark.parametrize(
    ("placements", "message"), [(["tp"], "2 dims"), (["tp", "tp"], "named twice"), (["pp", None], "no axis pp")]
)
def test_a_bad_marker_fails_where_it_is_called(placements, message):
    with pytest.raises(ValueError, match=message):
        shard_tensor(torch.ones(2, 2), TP, placements)


def test_an_op_without_a_rule_gets_whole_operands_and_is_reported(tmp_path):
    def function(x):
        return torch.linalg.matrix_exp(shard_tensor(x, TP, ["tp", None]).sin())

    outputs, changes = simulate(export(function, (x := torch.randn(4, 4),), tmp_path / "a.pt2"), (x,))
    assert changes.data["without_rule"] == {"aten.linalg_matrix_exp": 1}
    assert [row["cause"] for row in changes.data["collectives"]] == ["linalg_matrix_exp has no rule"]
    torch.testing.assert_close(outputs, [function(x)])


def test_ranks_draw_different_parts_and_agree_on_the_whole(tmp_path):
    def function(x):
        noise = shard_tensor(torch.randn(4, 16), TP, ["tp", None])
        return noise, nn.functional.dropout(shard_tensor(x, TP, ["tp", None]), 0.5), torch.rand(3)

    x = torch.ones(4, 16)
    partition(export(function, (x,), tmp_path / "a.pt2"), tmp_path / "ranks")
    judge_module(tmp_path / "ranks", function, (x,))  # with one seed, they draw what one device does
    first, second = run_ranks(tmp_path / "ranks", [((x,), {})], seeds=[1, 2])
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not any(torch.equal(drawn[:2], drawn[2:]) for drawn in first[0][:2])


def test_a_mark_on_a_draw_in_place_is_met(tmp_path):
    def function(x):
        return x + shard_tensor(torch.empty(4, 8).normal_(), TP, ["tp", None])

    changes = shard(export(function, (torch.ones(4, 8),), tmp_path / "a.pt2"))
    assert split_dims(changes) == {"args_0": 0} and not changes.left


def test_a_mark_on_a_complex_value_moves_to_its_real_form(tmp_path):
    def function(module, x):
        return shard_tensor(x * shard_tensor(module.gain, TP, ["tp"]).conj(), TP, [None, "tp"]).imag.sum(1)

    model, x = Function(function, gain=torch.randn(4, dtype=torch.complex64)), torch.randn(3, 4)
    lower(export(model, (x,), tmp_path / "a.pt2"), tmp_path / "real.pt2", "complex")
    assert split_dims(shard(tmp_path / "real.pt2"))["gain"] == 0
    partition(tmp_path / "real.pt2", tmp_path / "ranks")
    judge_module(tmp_path / "ranks", model, (x,))


def test_a_marked_weight_is_cast_and_then_split(marked, tmp_path):
    lower(marked[1], tmp_path / "half.pt2", "cast:storage=float16")
    assert str(storage.load(tmp_path / "half.pt2").weights["up.weight"].type) == "float16[8, 6]"
    assert split_dims(shard(tmp_path / "half.pt2"))["up.weight"] == 0
