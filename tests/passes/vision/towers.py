"""Tiny, seeded vision towers of any transformers package, from its own default config made small."""

import importlib
import inspect

import torch

from fixtures import zoo

SMALL = dict(
    depth=2, num_hidden_layers=2, num_heads=2, num_attention_heads=2, num_key_value_heads=2, head_dim=16,
    hidden_size=32, embed_dim=32, out_hidden_size=32, intermediate_size=48, projection_intermediate_size=48,
    patch_size=2, spatial_patch_size=2, image_size=10, window_size=8, fullatt_block_indexes=[1],
    num_position_embeddings=25, num_patches=25, pos_emb_height=5, pos_emb_width=5, deepstack_visual_indexes=[0],
)  # fmt: skip


def tower(package, name, attention="sdpa", **sizes):
    model = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), name)
    kind = inspect.signature(model.__init__).parameters["config"].annotation
    kind = model.config_class if kind is inspect.Parameter.empty else kind
    config = kind(**{key: size for key, size in SMALL.items() if hasattr(kind, key)} | sizes)
    config._attn_implementation = attention
    torch.manual_seed(0)
    with torch.no_grad():
        return zoo.randomise(model(config)).eval()


def qwen2_5(attention="sdpa", **sizes):
    return tower("qwen2_5_vl", "Qwen2_5_VisionTransformerPretrainedModel", attention, **sizes)


def qwen3(attention="sdpa", **sizes):
    return tower("qwen3_vl", "Qwen3VLVisionModel", attention, **sizes)
