"""An export without data, once attached, is judged by stock PyTorch against the model that the checkpoint is of."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch._subclasses import FakeTensorMode

from fixtures.distributed import Logits
from lowering.errors import BadInput
from lowering.ir import storage
from tests.judge import judge_module
from tests.passes.shard import ranks
from tests.programs import command, export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.fixture
def llama():
    """A folder of several files with an index, which leaves out the tied head, and the buffers beside it."""
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained("folder", max_shard_size="30kB")
    save_file({name: x.clone() for name, x in model.model.rotary_emb.named_buffers("rotary_emb")}, "rest.safetensors")
    with torch.device("meta"):
        ids = torch.zeros(2, 8, dtype=torch.int64)
        export(
            Logits(transformers.LlamaForCausalLM(config)).eval(),
            [ids],
            "in.pt2",
            dynamic=[{1: torch.export.Dim.DYNAMIC}],
        )
    return Logits(model)


def test_a_meta_export_runs_with_a_hugging_face_folder(llama):
    lower("in.pt2", "out.pt2", "attach:weights=folder+rest.safetensors", "prune", verify=True)
    judge_module("out.pt2", llama, torch.export.load("out.pt2").example_inputs[0], (torch.randint(64, (2, 5)),))


def test_ranks_get_their_slices_in_one_run(llama):
    lower("in.pt2", "ranks", "attach:weights=folder+rest.safetensors", "shard:mesh=tp2,plan=auto", "partition")
    ranks.judge_module("ranks", llama, (torch.randint(64, (2, 5)),))


def test_a_buffer_that_the_checkpoint_leaves_out_is_named_with_the_cure(llama):
    told = command("run", "in.pt2", "-o", "out.pt2", "-p", "attach:weights=folder", status=2).stderr
    assert "missing: lm.model.rotary_emb.inv_freq" in told and "weights=DIR+FILE" in told


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


@pytest.fixture
def meta():
    with torch.device("meta"):
        export(small(), [torch.randn(5, 3)], "in.pt2")


def test_all_faults_are_listed_at_once_with_near_names(meta):
    tensors = small().state_dict()
    tensors["0.weigth"], tensors["1.bias"] = tensors.pop("0.weight"), torch.zeros(7)
    save_file(tensors, "w.safetensors")
    with pytest.raises(BadInput, match="1 missing, 1 misshapen, 1 surplus") as refusal:
        lower("in.pt2", "out.pt2", "attach:weights=w.safetensors")
    assert refusal.value.problems[0].reason.startswith("missing: 0.weight; did you mean 0.weigth")


def test_a_prefix_and_another_float_dtype_are_seen_through(meta):
    model = small().bfloat16()
    save_file({f"_orig_mod.net.{name}": x for name, x in model.state_dict().items()}, "w.safetensors")
    report = lower("in.pt2", "out.pt2", "attach:weights=w.safetensors")
    assert report.passes[0].changes.warnings == ["4 weights went from bfloat16 to float32"]
    judge_module("out.pt2", model.float(), (torch.randn(5, 3),))


def test_names_that_fit_in_two_ways_are_refused(meta):
    save_file(
        {f"{side}.{name}": x for side in ("ema", "net") for name, x in small().state_dict().items()}, "w.safetensors"
    )
    with pytest.raises(BadInput, match="fit in two ways"):
        lower("in.pt2", "out.pt2", "attach:weights=w.safetensors")


def test_a_fake_export_and_another_device():
    save_file((model := small()).state_dict(), "w.safetensors")
    with FakeTensorMode():
        export(small(), [torch.randn(5, 3)], "in.pt2")
    lower("in.pt2", "out.pt2", "attach:weights=w.safetensors")
    judge_module("out.pt2", model, (torch.randn(5, 3),))
    lower("in.pt2", "cuda.pt2", "attach:weights=w.safetensors,device=cuda:1")
    assert {str(value.tensor.device) for value in storage.load("cuda.pt2").graph.values()} == {"cuda:1"}


@pytest.mark.parametrize(
    ("damage", "told"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: b"version https://git-lfs", "not a safetensors"),
        (lambda data: data.replace(b"shape", b"shapo"), "damaged"),
    ],
)
def test_a_damaged_checkpoint_is_refused(meta, empty_folder, damage, told):
    save_file(small().state_dict(), file := empty_folder / "w.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(BadInput, match=told):
        lower("in.pt2", "out.pt2", "attach:weights=w.safetensors")
