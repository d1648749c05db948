"""`verify --layers` on models with one layer made worse on purpose."""

import json
import math

import pytest
import torch
from torch import nn

import fixtures
import lowering
from fixtures import quantized
from lowering.ir.ops import families
from lowering.tools.verification.compare import rank_layers
from tests import forked
from tests.programs import export, lower

pytestmark = pytest.mark.usefixtures("empty_folder")


def vit():
    from transformers import ViTConfig, ViTModel

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
            self.vit = ViTModel(ViTConfig(**sizes, image_size=16, patch_size=4), add_pooling_layer=False)

        def forward(self, x):
            return self.vit(x).last_hidden_state

    return quantized.export(Model(), torch.randn(2, 3, 16, 16))


@pytest.fixture(scope="module", params=[quantized.cnn, vit])
def pair(request, tmp_path_factory):
    torch.manual_seed(0)
    folder, program = tmp_path_factory.mktemp("layers"), request.param()
    torch.export.save(program, folder / "float.pt2")
    torch.export.save(quantized.pt2e(program, per_channel=False), folder / "int8.pt2")
    return lowering.load(folder / "float.pt2"), lowering.load(folder / "int8.pt2")


def layers_of(program):
    return [node for node in program.graph if node.packet in families.LINEARS | families.CONVOLUTIONS]


def coarsen_weight(program, layer):
    from lowering.bridge import tensors

    dequantize = layer.operands[1].producer
    codes = tensors.to_tensor(program.data_of(dequantize.operands[0]))
    program.set_weight(dequantize.operands[0], tensors.to_data((codes / 8).round().to(torch.int8)))
    dequantize.set_arg("scale", dequantize.arg("scale") * 8)


def test_a_layer_whose_weight_is_8_times_too_coarse_ranks_first(pair):
    for position in range(len(layers_of(pair[1]))):
        planted = pair[1].copy()
        coarsen_weight(planted, layer := layers_of(planted)[position])
        assert rank_layers(pair[0], planted)[0].module == layer.module


def test_a_layer_whose_activation_is_8_times_too_coarse_ranks_first(pair):
    """That of its output, or of its input where no layer made that."""
    tried = 0
    for position in range(len(layers_of(pair[1]))):
        planted = pair[1].copy()
        layer = layers_of(planted)[position]
        (user, *_) = layer.result.uses
        (user, *_) = user.result.uses if user.packet in families.CLAMPS else [user]
        if user.op not in families.QUANTIZE:
            user = layer.operands[0].producer.operands[0].producer
            if user.operands[0].producer is None or user.operands[0].producer.packet != "aten.gelu":
                continue
        for node in (user, *user.result.uses):
            node.set_arg("scale", node.arg("scale") * 8)
        assert rank_layers(pair[0], planted)[0].module == layer.module
        tried += 1
    assert tried >= 2


def test_the_figures_are_those_of_eager_pytorch():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(4, 8)
    export(model, [x], "a.pt2")
    with torch.no_grad():
        hidden, wanted = model[:2](x), model(x)
        model[0].weight.mul_(1.01)
        model[2].weight.mul_(1.1)
        alone, together = model[2](hidden), model(x)
    export(model, [x], "b.pt2")
    worst, second, last = rank_layers(lowering.load("a.pt2"), lowering.load("b.pt2"))
    assert (worst.module, second.module, last.module, last.added) == ("2", "0", "1", math.inf)
    for figure, actual in ((worst.added, alone), (worst.accumulated, together)):
        assert figure == pytest.approx(20 * math.log10(wanted.norm() / (actual - wanted).norm()), abs=0.01)


def test_after_a_cast_only_its_layers_add_error():
    source = fixtures.path("llama")
    lower(source, "cast.pt2", "cast:only=*.layers.1.mlp")
    layers = json.loads(forked.command("verify", source, "cast.pt2", "--layers", "--json").stdout)["layers"]
    noisy = {layer["module"].rpartition(".")[0] for layer in layers if (layer["added_db"] or math.inf) < 100}
    assert noisy == {"lm.model.layers.1.mlp"}
    assert "#" in forked.command("verify", source, "cast.pt2", "--layers").stdout
