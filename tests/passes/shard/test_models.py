"""Whole models under plan=auto, on real ranks."""

import json
from collections import Counter

import pytest
import torch
import transformers
from torch.export import Dim

import fixtures
import lowering
from fixtures import pretrained
from fixtures.quantized import Logits
from lowering.bridge.interpreter import RunError
from lowering.runtime.partition import interpret
from lowering.tools.verification.closeness import is_close
from tests import forked
from tests.judge import judge
from tests.passes.shard.checks import QUANTIZED, collectives, partition, shard, simulate, split_dims, token_calls
from tests.passes.shard.ranks import judge_module, judge_ranks
from tests.programs import export, lower

HUB = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
OPTIMUM = ["all_reduce"] * 5 + ["all_gather"]  # the embedding, two in each of two blocks, and the head


@pytest.mark.parametrize("name", ["llama", "gpt2", "q_llama_static"])
def test_stock_ranks_match_one_device_with_two_collectives_a_block(name, tmp_path):
    source, imports = fixtures.path(name), QUANTIZED if name.startswith("q_") else ()
    changes = partition(source, tmp_path / "ranks", "tp2", "auto")
    assert collectives(changes) == OPTIMUM
    assert not changes.left
    judge_ranks(tmp_path / "ranks", *token_calls(source, (2, 8), (2, 8), imports=imports), imports=imports)


def test_key_heads_that_are_fewer_than_the_ranks_are_split_and_gathered(tmp_path):
    changes = partition(fixtures.path("llama"), tmp_path / "ranks", "tp4", "auto")
    assert Counter(collectives(changes)) == Counter(OPTIMUM + ["all_gather"] * 4)
    assert max(changes.data["weight_bytes_per_rank"]) < 0.26 * changes.data["weight_bytes"]
    (warning,) = changes.warnings
    assert warning.startswith("2 heads cannot be split evenly over the 4 ranks") and "4 more all-gathers" in warning
    judge_ranks(tmp_path / "ranks", *token_calls(fixtures.path("llama"), (2, 8), (2, 8)))


def test_the_runtime_binds_the_axes_of_a_mesh(tmp_path):
    source = fixtures.path("llama")
    changes = partition(source, tmp_path / "ranks", "dp2+tp2", "auto", verify=True)
    assert split_dims(changes, 0) == {"ids": 0}
    assert Counter(row["axis"] for row in changes.data["collectives"]) == {"tp": 6, "dp": 1}
    judge_ranks(tmp_path / "ranks", *token_calls(source, (2, 8), (2, 8)))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_sharded_program_gives_the_same_bits_on_one_device(name, tmp_path):
    lower(fixtures.path(name), tmp_path / "out.pt2", "shard:mesh=dp2+tp2,plan=auto")
    judge(tmp_path / "out.pt2", *token_calls(fixtures.path(name), (2, 8)), atol=0, rtol=0)


def test_placements_survive_stock_load_and_save(tmp_path):
    source = fixtures.path("gpt2")
    lower(source, tmp_path / "a.pt2", "shard:mesh=tp2,plan=auto")
    torch.export.save(torch.export.load(tmp_path / "a.pt2"), tmp_path / "b.pt2")
    report = lower(tmp_path / "b.pt2", tmp_path / "ranks", "partition", verify=True)
    assert report.passes[0].changes.data["collectives"] == {"all_gather": 1, "all_reduce": 5}


@pytest.mark.parametrize("order", [("decompose:to=core", "shard"), ("shard", "decompose:to=core"), ("cast", "shard")])
def test_other_passes_may_come_before_or_after_shard(order, tmp_path):
    passes = ["shard:mesh=tp2,plan=auto" if name == "shard" else name for name in order]
    lower(fixtures.path("llama"), tmp_path / "whole.pt2", *passes)
    report = lower(tmp_path / "whole.pt2", tmp_path / "ranks", "partition")
    sums = 4 if "cast" in order else 5  # rows of an embedding in float8 cannot be summed, so it stays whole
    assert report.passes[0].changes.data["collectives"] == {"all_gather": 1, "all_reduce": sums}
    assert report.passes[0].changes.counts["split_weights"] >= 16
    judge_ranks(tmp_path / "ranks", *token_calls(tmp_path / "whole.pt2", (2, 8)))


def test_a_rank_holds_only_its_slices(tmp_path):
    changes = partition(fixtures.path("gpt2"), tmp_path / "ranks", "tp2", "auto")
    whole = torch.export.load(fixtures.path("gpt2")).state_dict
    own = torch.export.load(tmp_path / "ranks/rank1.pt2").state_dict
    qkv, out = (f"lm.transformer.h.1.attn.{name}.weight" for name in ("c_attn", "c_proj"))
    assert torch.equal(own[qkv], whole[qkv].view(64, 3, 2, 32)[:, :, 1].flatten(1))
    assert torch.equal(own[out], whole[out][32:])
    assert sum(weight.untyped_storage().nbytes() for weight in own.values()) == changes.data["weight_bytes_per_rank"][1]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Nothing in it divides: 101 words, 3 heads with 1 key head, a width of 50. Batch and length are dynamic."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=101, hidden_size=24, intermediate_size=50, num_hidden_layers=1, num_attention_heads=3,
        num_key_value_heads=1, tie_word_embeddings=True, initializer_range=0.2,
    )  # fmt: skip
    model = Logits(transformers.Qwen2ForCausalLM(config)).eval()
    dynamic = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    return model, export(
        model, (torch.randint(101, (4, 6)),), tmp_path_factory.mktemp("odd") / "a.pt2", dynamic=dynamic
    )


@pytest.mark.parametrize("mesh", ["tp2", "dp3", "dp2+tp2"])
def test_sizes_that_do_not_divide_and_dynamic_ones_work(odd, mesh, tmp_path):
    model, source = odd
    changes = partition(source, tmp_path / "ranks", mesh, "auto")
    assert split_dims(changes, 0)
    judge_module(tmp_path / "ranks", model, *[(torch.randint(101, shape),) for shape in [(4, 6), (2, 3), (7, 11)]])


def test_heads_that_do_not_divide_give_a_warning_with_the_cost(odd):
    plan = {"layers.*.self_attn.q_proj": "colwise", "layers.*.self_attn.o_proj": "rowwise"}
    (warning,) = (text for text in shard(odd[1], "tp2", plan).warnings if text.startswith("3 heads"))
    assert "lm.model.layers.0.self_attn" in warning
    assert "the busiest rank has 2, 33% more work" in warning
    (warning,) = shard(fixtures.path("llama"), "tp4", plan).warnings
    assert warning.startswith("2 heads cannot be split evenly over the 4 ranks")
    assert "every rank holds and applies all 32.8 kB" in warning  # k_proj and v_proj of two blocks


class Fused(torch.nn.Module):
    """Six query heads from a fused qkv, and an MLP with a fused gate."""

    def __init__(self, keys, gate):
        super().__init__()
        self.keys, self.gate = keys, gate
        self.qkv, self.out = torch.nn.Linear(8, 12 + 4 * keys), torch.nn.Linear(12, 8)
        self.up, self.down = torch.nn.Linear(8, 20), torch.nn.Linear(10, 8)

    def forward(self, x):
        pieces = self.qkv(x).split([12, 2 * self.keys, 2 * self.keys], -1)
        q, k, v = (piece.unflatten(-1, (-1, 2)).transpose(1, 2) for piece in pieces)
        k, v = (heads.repeat_interleave(6 // self.keys, 1) for heads in (k, v))
        x = x + self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.down(self.gate(self.up(torch.nn.functional.rms_norm(x, (8,)))))


@pytest.mark.parametrize(
    ("keys", "gate"),
    [(3, torch.nn.functional.glu), (1, lambda x: x[..., ::2].sigmoid() * x[..., 1::2])],
    ids=["glu", "interleaved"],
)
def test_auto_splits_fused_layers_and_tells_where_a_split_ends(keys, gate, tmp_path):
    model, args = Fused(keys, gate), (torch.randn(2, 5, 8),)
    outputs, changes = simulate(export(model, args, tmp_path / "a.pt2"), args, "tp2", "auto")
    assert {name.partition(".")[0] for name in split_dims(changes)} == {"qkv", "out", "up", "down"}
    causes = {row["module"]: row["cause"] for row in reversed(changes.data["collectives"])}
    assert causes[""] == "split_with_sizes needs dim 2 whole" and causes["down"] == "linear leaves a partial sum"
    torch.testing.assert_close(outputs, [model(*args)])


def mixtral():
    config = transformers.MixtralConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2,
        num_key_value_heads=2, num_local_experts=4, initializer_range=0.2,
    )  # fmt: skip
    return Logits(transformers.MixtralForCausalLM(config)), (torch.randint(32, (2, 5)),)


def cross_attention():
    return torch.nn.TransformerDecoderLayer(16, 2, 24, batch_first=True), (torch.randn(2, 3, 16), torch.randn(2, 5, 16))


@pytest.mark.parametrize(("build", "count"), [(mixtral, 4), (cross_attention, 3)])
def test_auto_splits_experts_and_packed_projections(build, count, tmp_path):
    model, args = build()
    outputs, changes = simulate(export(model.eval(), args, tmp_path / "a.pt2"), args, "tp2", "auto")
    matrices = {
        name for name, weight in model.named_parameters() if weight.dim() > 1 and not name.endswith("mlp.gate.weight")
    }
    assert matrices <= split_dims(changes).keys()
    assert len(collectives(changes)) == count
    torch.testing.assert_close(outputs, [model(*args)])


def test_a_token_outside_the_vocabulary_still_fails(odd, tmp_path):
    partition(odd[1], tmp_path / "ranks", "tp2", "auto")
    manifest = json.loads((tmp_path / "ranks/manifest.json").read_text())
    for token in (-1, 101):
        with pytest.raises(RunError, match="embedding failed"):
            interpret(tmp_path / "ranks", manifest, [torch.full((2, 2), token)], agree=is_close)


def test_the_report_for_64_ranks_needs_no_process_group(tmp_path):
    arguments = ("run", fixtures.path("llama"), "-o", tmp_path / "out.pt2", "-p", "shard:mesh=dp2+tp32,plan=auto")
    (entry,) = json.loads(forked.command(*arguments, "--json").stdout)["passes"]
    assert len(entry["details"]["weight_bytes_per_rank"]) == 64
    assert entry["details"]["weights"]["lm.model.layers.0.mlp.down_proj.weight"] == ["R", {"dim": 1, "units": 32}]


def test_inspect_counts_the_split_values_of_each_module(tmp_path):
    lower(fixtures.path("llama"), tmp_path / "out.pt2", "shard:mesh=tp2,plan=auto")
    text = forked.command("inspect", tmp_path / "out.pt2", "--blocks", "--json").stdout
    counts = {row["path"]: row["sharded"] for row in json.loads(text)["blocks"]["modules"]}
    assert counts["lm.model.layers.0.input_layernorm"] == 0
    assert counts["lm.model.layers.0.mlp.up_proj"] == 2  # its weight and its result
    assert counts["lm.model.layers.0.mlp.down_proj"] == 1  # its result is a partial sum


@pytest.mark.parametrize(("name", "ranks", "blocks", "words"), [("distilgpt2", 2, 6, 50257), ("smollm2", 3, 30, 49152)])
@pytest.mark.sweep
def test_pretrained_models_match_and_a_rank_has_its_share(name, ranks, blocks, words, tmp_path):
    source, folder = fixtures.path(name), tmp_path / "ranks"
    changes = partition(source, folder, f"tp{ranks}", "auto")
    assert len(collectives(changes)) <= 2 * blocks + 2
    assert not changes.warnings and not changes.left
    files = sorted(folder.glob("*.pt2"))
    assert len(files) == ranks
    assert max(file.stat().st_size for file in files) <= source.stat().st_size * (1 / ranks + 0.05)
    model = pretrained.Logits(HUB[name]).eval()
    calls = [(torch.tensor([[0, 40, words // 2, words - 1, 11]]),), (torch.randint(1000, (1, 33)),)]
    judge_module(folder, model, *calls, stock=name == "distilgpt2", atol=2e-4, rtol=1e-5)
    for file in files:
        file.unlink()


@pytest.mark.parametrize("later", ["cast", "complex", "fold", "vision"])
def test_a_pass_that_cannot_follow_shard_is_refused_in_a_later_run_too(later, tmp_path):
    source, sharded, output = fixtures.path("llama4_text"), tmp_path / "sharded.pt2", tmp_path / "out.pt2"
    with pytest.raises(lowering.BadInput, match=f"{later} cannot follow shard"):
        lower(source, output, "shard:mesh=tp2,plan=auto", later)
    lower(source, sharded, "shard:mesh=tp2,plan=auto")
    with pytest.raises(lowering.CannotLower, match=f"^{later}: the program is sharded"):
        lower(sharded, output, later)
    assert not output.exists()


def test_complex_may_follow_shard_where_it_has_nothing_to_do(tmp_path):
    lower(fixtures.path("gpt2"), tmp_path / "sharded.pt2", "shard:mesh=tp2,plan=auto")
    assert lower(tmp_path / "sharded.pt2", tmp_path / "out.pt2", "complex").passes[0].fidelity == "exact"
