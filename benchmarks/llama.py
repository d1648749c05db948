"""Exports of Llama on the meta device, and checkpoints for them. The exports are kept in build/."""

import json
import math
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "build" / "large"
KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
SIZES = {
    "llama-3-70b": ("bfloat16", 128256, 8192, 28672, 80, 64, 8),
    "llama-8gb": ("bfloat16", 128256, 4096, 14336, 14, 32, 8),
    "llama-1gb": ("float32", 32000, 2048, 5632, 3, 32, 4),
}
LENGTH = 512


def path(name):
    if not (file := FOLDER / f"{name}.pt2").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, "-m", "benchmarks.llama", name, file], check=True, capture_output=True)
    return file


def shapes_of(name):
    return json.loads(path(name).with_suffix(".json").read_text())


def attach(name, folder):
    """Write a checkpoint of zeros, and return the pass that attaches it."""
    label, width = {"bfloat16": ("BF16", 2), "float32": ("F32", 4)}[SIZES[name][0]]
    header, end = {}, 0
    for key, shape in shapes_of(name).items():
        header[key] = {"dtype": label, "shape": shape, "data_offsets": [end, end := end + width * math.prod(shape)]}
    text = json.dumps(header).encode()
    with (checkpoint := Path(folder, "model.safetensors")).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return f"attach:weights={checkpoint}+{path(name).with_suffix('.safetensors')}", end


def export(name, file):
    """Beside the program go its parameters' shapes, and the buffers that a checkpoint leaves out."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    from fixtures.distributed import Logits

    dtype, *sizes = SIZES[name]
    config = LlamaConfig(**dict(zip(KEYS, sizes, strict=True)))
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(getattr(torch, dtype)).eval()
    model.model.rotary_emb.float()
    rotary = type(model.model.rotary_emb)(config)
    save_file({key: x.clone() for key, x in rotary.named_buffers("rotary_emb")}, file.with_suffix(".safetensors"))
    file.with_suffix(".json").write_text(json.dumps({key: x.shape for key, x in model.named_parameters()}))
    ids = torch.zeros(1, LENGTH, dtype=torch.long, device="meta")
    torch.export.save(torch.export.export(Logits(model), (ids,)), file)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
