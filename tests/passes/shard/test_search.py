"""The search is held against trying every plan, and its plans against one device."""

import itertools
import random

import pytest
import torch
from torch import nn

import fixtures
from lowering.analysis.sharding import machine
from lowering.analysis.sharding.completion import Completion, Seeds
from lowering.analysis.sharding.mesh import Mesh
from lowering.analysis.sharding.placements import split_of
from lowering.analysis.sharding.propagation import Propagation
from lowering.analysis.sharding.transfers import traffic_of
from lowering.errors import BadInput, CannotLower
from lowering.ir import storage
from lowering.passes.shard.layers import Layers
from lowering.passes.shard.search.aims import SLACK, Search
from lowering.passes.shard.weights import Weights
from tests.passes.shard.checks import collectives, partition, shard, simulate, split_dims
from tests.passes.shard.ranks import judge_ranks
from tests.programs import command, export, lower


class Drawn(nn.Module):
    """Two or three layers of unlike widths, with ops between them that some splits cannot pass."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.widths = [draw.choice([6, 64, 256, 1024]) for _ in range(draw.choice([3, 4]))]
        for name, pair in zip("abc", itertools.pairwise(self.widths), strict=False):
            self.add_module(name, nn.Linear(*pair, bias=False))
        self.between = [draw.choice(["relu", "softmax", "fork"]) for _ in self.widths[1:]]

    def forward(self, x):
        extra = []
        for layer, kind in zip(self.children(), self.between, strict=True):
            x = layer(x)
            extra += [x] if kind == "fork" else []
            x = x.relu() if kind == "relu" else x.softmax(-1) if kind == "softmax" else x
        return x, *extra


def measure(program, completion, chosen):
    """The weights on a rank and the seconds of communication, from the transfers that `partition` would emit."""
    completion.solve([Seeds(fixed=dict(chosen))])
    moved = [transfer for transfer in traffic_of(completion).transfers if transfer.move.is_collective]
    if any(transfer.value in program.inputs for transfer in moved):
        return None
    held = sum(value.tensor.nbytes * machine.share_of(completion.of(value)[0], 2) for value in large(completion))
    return held, sum(machine.time_of(transfer.move, transfer.value.tensor.nbytes, 2) for transfer in moved)


def large(completion):
    return Weights(completion.flow, Layers(completion.flow), completion.memory, 2).large


@pytest.mark.parametrize("seed", range(10))
def test_no_plan_is_better_than_the_one_that_is_found(seed, tmp_path):
    model = Drawn(seed)
    program = storage.load(export(model, [torch.randn(512, model.widths[0])], tmp_path / "a.pt2"))
    completion = Completion(program, Mesh.parse(["tp2"]))
    Search(completion, 0).split_weights(run := Propagation(completion.flow, {}))

    def list_strategies(step):
        splits = [
            (port, split_of(value.tensor.shape, dim, 2)) for port, value in enumerate(step.ports) for dim in (0, 1)
        ]
        found = {step.rule.follow(port, split) for port, split in splits if step.role.name != "INPUT"} - {None}
        splits_rows = {one for one in found if step.role.name == "CALL" and getattr(one[0], "dim", 1) == 0}
        return [step.replicated, *(found - splits_rows)]  # the batch is for another axis

    steps = completion.flow.steps
    plans = (dict(zip(steps, picks, strict=True)) for picks in itertools.product(*map(list_strategies, steps)))
    costs = [cost for plan in plans if (cost := measure(program, completion, plan))]
    held, seconds = measure(program, completion, run.chosen)
    assert len(costs) > 20 and held <= SLACK * min(costs)[0]
    assert seconds == pytest.approx(min(time for size, time in costs if size <= SLACK * min(costs)[0]))


def judge_fixture(name, folder):
    references = fixtures.references(name)
    calls = [(reference["args"], reference["kwargs"]) for reference in references]
    imports = ("transformers.integrations.moe",) if name in ("mixtral_grouped", "qwen3_next") else ()
    judge_ranks(
        folder, calls, [reference["outputs"] for reference in references], imports=imports, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["flux", "wan_dyn", "vit", "mamba2", "qwen3_next", "mixtral_batched"])
@pytest.mark.sweep
def test_a_rank_of_two_holds_little_over_half(name, tmp_path):
    data = partition(fixtures.path(name), tmp_path / "ranks", "tp2", "auto").data
    assert max(data["weight_bytes_per_rank"]) <= 0.58 * data["weight_bytes"]
    judge_fixture(name, tmp_path / "ranks")


def test_a_static_cache_is_split_by_heads_though_an_unused_buffer_shares_it(tmp_path):
    changes = partition(fixtures.path("llama_cached"), tmp_path / "ranks", "tp2", "auto")
    assert [dim for name, dim in split_dims(changes).items() if "lifted_tensor" in name] == [1] * 8
    assert collectives(changes) == ["all_reduce"] * 9 + ["all_gather"]
    assert changes.data["memory"]["state"] > 0
    judge_fixture("llama_cached", tmp_path / "ranks")


def shard_with(name, folder, options, *later):
    return lower(fixtures.path(name), folder / "out", f"shard:{options}", *later).passes[0].changes


def test_with_a_memory_limit_it_splits_no_more_than_it_must(tmp_path):
    def plan(limit):
        return shard_with("llama", tmp_path, f"mesh=tp2,plan=auto,memory={limit}")

    with pytest.raises(CannotLower, match="a rank needs at least") as refusal:
        plan("100kB")
    least = int(refusal.value.hint.removeprefix("memory=").split()[0])
    tight, middle, roomy = plan(least), plan("260kB"), plan("1GB")
    assert tight.data["memory"]["total"] <= least < middle.data["memory"]["total"] <= 260_000
    assert len(collectives(tight)) > len(collectives(middle)) > len(collectives(roomy)) == 0


def test_a_file_overrides_a_part_and_the_report_says_why_a_weight_is_whole(tmp_path):
    (tmp_path / "plan.toml").write_text('"layers.0.mlp" = "replicate"')
    changes = shard_with("llama", tmp_path, f"mesh=tp2,plan=auto+{tmp_path / 'plan.toml'}")
    assert {(row["weight"].split(".")[3], row["reason"]) for row in changes.data["left_whole"]} == {
        ("0", "a mark says so")
    }
    assert "lm.model.layers.1.mlp.up_proj.weight" in split_dims(changes)


def test_a_plan_marks_the_input_and_output_of_a_module(tmp_path):
    model, args = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.Tanh())), (torch.randn(2, 6, 4),)
    source = export(model, args, tmp_path / "a.pt2")
    outputs, changes = simulate(source, args, "sp2", {"1:input": ["", "sp", ""], "1:output": ["", "", "sp"]})
    assert collectives(changes) == ["all_to_all", "all_gather"]
    torch.testing.assert_close(outputs, [model(*args)])
    with pytest.raises(BadInput, match="has 1 tensors as inputs"):
        shard(source, "sp2", {"1:input1": ["", "sp", ""]})


def test_a_diff_shows_placements_in_short(tmp_path):
    shard_with("gpt2", tmp_path, "mesh=tp2,plan=auto")
    told = command("diff", fixtures.path("gpt2"), tmp_path / "out", status=1).stdout
    assert "S1x3" in told and '"operands"' not in told
