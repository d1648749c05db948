import subprocess
import sys

import pytest
import torch
from torch import nn

import fixtures
import lowering
from lowering.analysis.structure.grouping import by_block
from lowering.analysis.structure.selection import select
from lowering.analysis.structure.stacks import Structure
from lowering.analysis.structure.views import blocks_section, module_section
from lowering.errors import BadInput
from tests.blocks import Block, Nameless, Tied, Tower, latte
from tests.programs import command, command_json, export, lower


def stacks_of(path):
    """For each stack: its role, its number of blocks, and those that hold cross-attention."""
    stacks = blocks_section(lowering.load(path)).data["stacks"]
    return {
        stack["path"]: (
            stack["role"],
            len(stack["blocks"]),
            [at for at, block in enumerate(stack["blocks"]) if block["cross_attention"]],
        )
        for stack in stacks
    }


def kinds_in(path, block):
    children = Structure(lowering.load(path)).scopes.by_path[block].children
    return {name: " ".join(sorted(scope.kinds)) for name, scope in children.items() if scope.kinds}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return export(*latte(), tmp_path_factory.mktemp("latte") / "latte.pt2")


STACKS = {
    "wan": {"blocks": ("spatial", 2, [0, 1])},
    "zimage": {
        "noise_refiner": ("spatial", 1, []),
        "context_refiner": ("spatial", 1, []),
        "layers": ("spatial", 2, []),
    },
    "qwenimage": {"transformer_blocks": ("spatial", 2, [])},  # joint attention is no cross-attention
    "llama4_text": {"model.layers": ("spatial", 2, [])},
    "gpt2": {"lm.transformer.h": ("spatial", 2, [])},
    "q_llama_static": {"lm.model.layers": ("spatial", 2, [])},
    "unet_freeu": {
        "down_blocks": ("repeated", 2, []),
        "down_blocks.0.resnets": ("repeated", 1, []),
        "down_blocks.1.resnets": ("repeated", 1, []),
        "mid_block.resnets": ("repeated", 2, []),
        "mid_block.attentions": ("repeated", 1, [0]),
        "mid_block.attentions.0.transformer_blocks": ("spatial", 1, [0]),
        "up_blocks": ("repeated", 2, []),
        "up_blocks.0.resnets": ("repeated", 2, []),
        "up_blocks.1.resnets": ("repeated", 2, []),
    },
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.sweep
def test_the_stacks_of_real_architectures_are_found(name):
    assert stacks_of(fixtures.path(name)) == STACKS[name]


def test_temporal_blocks_are_told_from_spatial_ones(video):
    assert stacks_of(video) == {
        "transformer_blocks": ("spatial", 2, [0, 1]),
        "temporal_transformer_blocks": ("temporal", 2, []),
    }


@pytest.mark.parametrize(
    "name, module, kinds",
    [
        (
            "wan",
            "blocks.1",
            dict(
                norm1="norm", attn1="attention", norm2="norm", attn2="attention cross", norm3="norm", ffn="feedforward"
            ),
        ),
        ("gpt2", "lm.transformer.h.0", dict(ln_1="norm", attn="attention", ln_2="norm", mlp="feedforward")),
        ("gpt2", "lm.transformer.h.0.attn", dict(c_attn="linear", c_proj="linear")),
        ("gpt2", "lm.transformer", dict(wte="embedding", wpe="embedding", ln_f="norm")),
        (
            "llama4_text",
            "model.layers.0",
            dict(
                input_layernorm="norm",
                self_attn="attention",
                post_attention_layernorm="norm",
                feed_forward="feedforward",
            ),
        ),
        (
            "unet_freeu",
            "mid_block.resnets.0",
            dict(norm1="norm", conv1="convolution", time_emb_proj="linear", norm2="norm", conv2="convolution"),
        ),
    ],
)
def test_modules_are_told_apart(name, module, kinds):
    assert kinds_in(fixtures.path(name), module) == kinds


@pytest.mark.parametrize("how", ["default", "strict", "decomposed"])
def test_the_data_flow_decides_where_names_say_nothing_or_mislead(tmp_path, how):
    args, path = (torch.randn(1, 3, 8), torch.randn(1, 3, 8)), tmp_path / "in.pt2"
    program = torch.export.export(Nameless(), args, strict=how == "strict")
    torch.export.save(program.run_decompositions() if how == "decomposed" else program, path)
    assert stacks_of(path) == {"trunk": ("spatial", 3, [1])}
    assert kinds_in(path, "trunk.1") == dict(one="attention", attn2="attention cross", tail="feedforward")
    assert kinds_in(path, "trunk.2") == dict(one="attention", attn2="attention", tail="feedforward")


def test_pytorchs_own_transformer_is_understood(tmp_path):
    model = nn.Transformer(8, 2, 1, 2, 16, batch_first=True).eval()
    path = export(model, (torch.randn(1, 3, 8), torch.randn(1, 4, 8)), tmp_path / "in.pt2")
    assert stacks_of(path) == {"encoder.layers": ("spatial", 1, []), "decoder.layers": ("spatial", 2, [0, 1])}
    assert kinds_in(path, "decoder.layers.1") == dict(
        self_attn="attention", multihead_attn="attention cross", linear1="feedforward linear",
        linear2="feedforward linear", norm1="norm", norm2="norm", norm3="norm",
    )  # fmt: skip


def test_a_resnets_layers_are_no_transformer_blocks(tmp_path):
    model = nn.Sequential()
    model.layers = nn.Sequential(*(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)) for _ in range(2)))
    assert stacks_of(export(model.eval(), (torch.randn(1, 2, 3, 3),), tmp_path / "in.pt2")) == {
        "layers": ("repeated", 2, [])
    }


def test_a_function_has_no_blocks_and_no_modules(tmp_path):
    program = lowering.load(export(torch.sin, (torch.randn(2),), tmp_path / "in.pt2"))
    assert blocks_section(program).lines == ["no stack of blocks was found"]
    with pytest.raises(BadInput, match="records no modules"):
        module_section(program, "layers")


def test_each_module_has_the_bytes_that_pytorch_counts(tmp_path):
    model = Tied()
    path = export(model, (torch.randint(50, (2, 3)),), tmp_path / "in.pt2")
    found = {row["path"]: row["weight_bytes"] for row in blocks_section(lowering.load(path)).data["modules"]}
    assert found == {
        name: sum(parameter.nbytes for parameter in module.parameters()) for name, module in model.named_modules()
    }


def marked(path, module):
    data = module_section(lowering.load(path), module).data
    return {mark for mark in ("complex", "quantized", "sharded") if data[mark]}


def test_complex_quantized_and_sharded_values_are_counted_where_they_are(tmp_path):
    source = fixtures.path("llama4_text")
    assert marked(source, "model.layers.0.self_attn") == {"complex"}
    assert marked(source, "model.layers.0.feed_forward") == set()
    lower(fixtures.path("q_llama_static"), tmp_path / "folded.pt2", "qdq:mode=fold")
    for path in (fixtures.path("q_llama_static"), tmp_path / "folded.pt2"):
        assert marked(path, "lm.model.layers.1.mlp") == {"quantized"}
    lower(fixtures.path("gpt2"), tmp_path / "sharded.pt2", "shard:mesh=tp2,plan=auto")
    assert marked(tmp_path / "sharded.pt2", "lm.transformer.h.0.mlp.c_fc") == {"sharded"}
    assert marked(tmp_path / "sharded.pt2", "lm.transformer.h.0.ln_1") == set()


def test_inspect_collapses_equal_blocks_and_keeps_an_odd_one_apart(tmp_path):
    model = Tower()
    model.blocks[1].up = nn.Linear(8, 16, bias=False)
    lines = command("inspect", export(model, (torch.randn(1, 8),), tmp_path / "in.pt2"), "--blocks").stdout.splitlines()
    blocks = [" ".join(line.split()) for line in lines if " Block " in line]
    assert [line.partition(" Block")[0] for line in blocks] == ["blocks.{0,2} x2", "blocks.1"]
    assert blocks[0].endswith("5 1.18 kB float32") and blocks[1].endswith("5 1.12 kB float32")


def test_inspect_shows_one_module_or_suggests_another():
    path = fixtures.path("gpt2")
    module = command_json("inspect", path, "--module", "lm.transformer.h.1.mlp")["module"]
    assert [child["path"].rpartition(".")[2] for child in module["children"]] == ["c_fc", "act", "c_proj", "dropout"]
    assert module["ops"]["aten.addmm"] == 2 and len(module["weights"]) == 4
    assert "did you mean lm.transformer.h.1.mlp?" in command("inspect", path, "-m", "h.1.mlp", status=2).stderr


def test_finding_blocks_imports_no_torch():
    script = (
        "import sys, lowering; from lowering.analysis.structure.views import blocks_section;"
        "assert blocks_section(lowering.load(sys.argv[1])).data['stacks'] and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, fixtures.path("wan")], check=True)


def test_rows_that_differ_only_in_their_block_are_merged(tmp_path):
    program = lowering.load(export(Tower(), (torch.randn(1, 8),), tmp_path / "in.pt2"))
    rows = [("first", 1), *((f"blocks.{at}.up", 1) for at in range(3))]
    rows += [("blocks.0.down", 1), ("blocks.1.down", 2), ("blocks.2.down", 1)]
    assert by_block(program, rows) == [
        ("first", 1),
        ("blocks.*.up (the same in 3 blocks)", 1),
        ("blocks.{0,2}.down (the same in 2 blocks)", 1),
        ("blocks.1.down", 2),
    ]


@pytest.mark.parametrize(
    "name, step",
    [
        ("gpt2", "cast"),
        ("gpt2", "shard:mesh=tp2,plan=auto"),
        ("q_llama_static", "qdq:mode=fold"),
    ],
)
def test_the_report_of_a_run_groups_by_block(tmp_path, name, step):
    output = command("run", fixtures.path(name), "-o", tmp_path / "out.pt2", "-p", step).stdout
    assert "(the same in 2 blocks)" in output


class Turning(Block):
    def forward(self, x):
        return torch.complex(x, super().forward(x)).exp().real


def test_the_report_of_complex_groups_its_regions_by_block(tmp_path):
    model = Tower()
    model.blocks = nn.ModuleList(Turning() for _ in range(3))
    report = lower(export(model, (torch.randn(1, 8),), tmp_path / "in.pt2"), tmp_path / "out.pt2", "complex")
    for rows in (report.passes[0].changes.tables[0].rows, report.grouped_modules):
        assert [row[0] for row in rows] == ["blocks.* (the same in 3 blocks)"]


def selected(path, only=(), skip=(), depth=2):
    program = lowering.load(path)
    chosen = select(program, only, skip)
    return {".".join(node.module.split(".")[:depth]) for node in program.graph if chosen(node)}


def test_selectors_name_kinds_and_paths(video):
    spatial, temporal = ([f"{prefix}transformer_blocks.{at}" for at in (0, 1)] for prefix in ("", "temporal_"))
    assert selected(video, ["@spatial"]) == set(spatial)
    assert selected(video, ["@temporal"]) == set(temporal)
    assert selected(video, ["@cross"], depth=3) == {f"{block}.attn2" for block in spatial}
    assert selected(video, ["@feedforward"], ["@spatial"], depth=3) == {f"{block}.ff" for block in temporal}
    assert selected(video, ["@attention"], ["@cross", "*.0"], depth=3) == {
        f"{blocks[1]}.attn1" for blocks in (spatial, temporal)
    }
    assert selected(video, ["transformer_blocks.[1-9]", "proj_out"]) == {spatial[1], "proj_out"}


@pytest.mark.parametrize(
    "selector, message",
    [
        ("@temporal", "(?s)matches no module.*this program has @attention"),
        ("@atention", "(?s)no such kind.*@attention"),
        ("h.*.mlp", r"(?s)matches no module.*did you mean lm\.transformer\.h\.0\.mlp"),
        ("lm.transformer.h.*.mpl", r"did you mean lm\.transformer\.h\.\*\.mlp"),
        ("[", "matches no module"),
    ],
)
def test_a_selector_that_matches_nothing_is_refused_with_a_hint(selector, message):
    with pytest.raises(BadInput, match=message):
        selected(fixtures.path("gpt2"), ["@attention", selector])


@pytest.mark.parametrize("step", ["cast", "complex", "qdq"])
@pytest.mark.parametrize("option", ["only", "skip"])
def test_each_pass_refuses_such_a_selector(tmp_path, step, option):
    with pytest.raises(BadInput, match=f"{option}=@cross matches no module"):
        lower(fixtures.path("q_llama_static"), tmp_path / "out.pt2", f"{step}:{option}=@cross")
    assert not (tmp_path / "out.pt2").exists()
