"""Axes for experts, the context and a pipeline, on real gloo ranks against the eager models."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import fixtures
from lowering.errors import BadInput, CannotLower
from tests.passes.shard.checks import collectives, split_dims
from tests.passes.shard.ranks import judge_module
from tests.passes.shard.test_search import judge_fixture
from tests.programs import export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")


def partition(source, options, **more):
    return lower(source, "ranks", f"shard:{options}", "partition", **more).passes[0].changes


@pytest.mark.parametrize("mesh", ["ep2", "ep3", "ep2+tp2"])
@pytest.mark.parametrize("name", ["mixtral_grouped", "mixtral_batched"])
@pytest.mark.sweep
def test_each_rank_holds_its_experts_and_no_weight_moves(name, mesh):
    changes = partition(fixtures.path(name), f"mesh={mesh},plan=auto,experts=ep")
    assert [dim for weight, dim in split_dims(changes, 0).items() if "experts" in weight] == [0] * 4
    sent = [row for row in changes.data["collectives"] if row["axis"] == "ep"]
    assert {row["op"] for row in sent} == {"all_reduce"} and all("mm" in row["cause"] for row in sent)
    judge_fixture(name, "ranks")


@pytest.mark.parametrize("name", ["mixtral_grouped", "mixtral_batched"])
def test_the_expert_plan_of_hugging_face_works(name, empty_folder):
    plan = {"layers.*.mlp.gate": "ep_router", "layers.*.mlp.experts": "moe_tp_experts"}
    plan |= {f"layers.*.mlp.experts.{part}": "grouped_gemm" for part in ("gate_up_proj", "down_proj")}
    (empty_folder / "plan.json").write_text(json.dumps(plan))
    assert set(collectives(partition(fixtures.path(name), "mesh=tp2,plan=plan.json", verify=True))) == {"all_reduce"}


@pytest.mark.parametrize(
    ("name", "mesh", "attentions"),
    [("flux", "cp2", 2), ("flux_dyn", "cp2", 2), ("wan_dyn", "cp2", 1), ("wan_dyn", "cp2+tp2", 1)],
)
@pytest.mark.sweep
def test_the_context_is_split_with_all_to_alls_around_attention(name, mesh, attentions):
    changes = partition(fixtures.path(name), f"mesh={mesh},plan=auto,context=cp")
    assert not split_dims(changes, 0)
    assert collectives(changes).count("all_to_all") >= 4 * attentions
    judge_fixture(name, "ranks")


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(4, 30), nn.Linear(10, 4)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 5, 2)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def test_neither_heads_nor_tokens_need_divide():
    model = Attending()
    changes = partition(export(model, [torch.randn(1, 7, 4)], "in.pt2"), "mesh=cp3,context=cp")
    assert "all_to_all" in collectives(changes)
    judge_module("ranks", model, (torch.randn(1, 7, 4),))


@pytest.mark.parametrize("mesh", ["pp2", "pp3", "pp2+tp2"])
def test_stages_hold_their_blocks_and_their_cache(mesh):
    changes = partition(fixtures.path("llama_cached"), f"mesh={mesh},plan=auto,pipeline=pp", verify=True)
    first = torch.export.load("ranks/rank0.pt2")
    held = {**first.state_dict, **first.constants}
    assert any("layers.0.mlp" in name for name in held) and not any("layers.3.mlp" in name for name in held)
    assert not any("layers.3.keys" in name for name in held)
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in held.values()}.values())
    assert size == pytest.approx(changes.data["weight_bytes_per_rank"][0], rel=0.01)
    judge_fixture("llama_cached", "ranks")


_OVERLAP = """
import sys, time, torch, torch.distributed as dist, lowering.runtime
from pathlib import Path

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{Path('store').absolute()}", rank=rank, world_size=2)
model, send, sent = lowering.runtime.load("ranks", micro_batches=3), dist.isend, []


def count(*arguments):
    sent.append(send(*arguments))
    Path(f"sent{len(sent)}").touch()
    return sent[-1]


dist.isend = count
deadline = time.monotonic() + 120
while rank and not Path("sent3").exists():  # the second stage starts only when the first has done all three
    assert time.monotonic() < deadline
    time.sleep(0.05)
x, want = torch.load("call.pt")
torch.testing.assert_close(model(x), want)
"""


@torch.no_grad()
def test_a_stage_goes_on_to_its_next_micro_batch_without_waiting():
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))), torch.randn(7, 4)
    partition(export(model, [x], "in.pt2", dynamic=[{0: torch.export.Dim.DYNAMIC}]), "mesh=pp2,pipeline=pp")
    torch.save((x, model(x)), "call.pt")
    ranks = [subprocess.Popen([sys.executable, "-c", _OVERLAP, str(rank)]) for rank in range(2)]
    try:
        assert [process.wait(180) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


def test_state_that_two_stages_would_share_is_refused():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
            self.register_buffer("last", torch.zeros(2, 4))

        def forward(self, x):
            return self.last.copy_(self.layers[1](self.layers[0](x + self.last))) * 2

    with pytest.raises(CannotLower, match="several stages of the pipeline would use the state last"):
        partition(export(Looping(), [torch.randn(2, 4)], "in.pt2"), "mesh=pp2,pipeline=pp")


@pytest.mark.parametrize(
    ("options", "told"), [("experts=pe", "no such axis"), ("experts=ep,context=ep", "cannot be for both")]
)
def test_a_role_needs_an_axis_of_its_own(options, told):
    with pytest.raises(BadInput, match=told):
        partition(fixtures.path("llama"), f"mesh=ep2,{options}")
