"""Exports of Llama on the meta device, and checkpoints for them. They are kept in build/."""

import json
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "large"
SIZES = {
    "llama-3-70b": dict(
        vocab_size=128256, hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64,
        num_key_value_heads=8,
    ),
    "llama-8gb": dict(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=14, num_attention_heads=32,
        num_key_value_heads=8,
    ),
}  # fmt: skip
LENGTH = 512


def export(name, file):
    """Beside the program go its parameters' shapes, and the buffers that a checkpoint leaves out."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    from fixtures.distributed import Logits

    config = LlamaConfig(**SIZES[name])
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval()
    model.model.rotary_emb.float()
    rotary = type(model.model.rotary_emb)(config)
    save_file({key: x.clone() for key, x in rotary.named_buffers("rotary_emb")}, file.with_suffix(".safetensors"))
    file.with_suffix(".json").write_text(json.dumps({key: x.shape for key, x in model.named_parameters()}))
    ids = torch.zeros(1, LENGTH, dtype=torch.long, device="meta")
    torch.export.save(torch.export.export(Logits(model), (ids,)), file)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
