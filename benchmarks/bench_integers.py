"""SmolLM2-135M in ExecuTorch on one thread, with weights in float32, int8 and int4, beside torchao's.

torchao quantizes the same layers before export, weights only. All then take the same way to a .pte that decodes one
token a call. The error is that of the logits of 32 tokens, relative to the float model's in transformers.

Its converter takes an hour over the five. `python -m benchmarks.bench_integers short` keeps the first 2 of 30 blocks.
"""

import sys
import time
from functools import partial
from pathlib import Path

import torch

import fixtures
from benchmarks import measure
from fixtures import decoding, pretrained

DECODE = "stateless", "specialize:shapes=input_ids:1x1"


def export_with_torchao(bits, blocks, path):
    from torchao.quantization import IntxWeightOnlyConfig, PerAxis, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    def prepare(model):
        config = IntxWeightOnlyConfig(*((torch.int8, PerAxis(0)) if bits == 8 else (torch.int4, PerGroup(32))))
        quantize_(model, config, lambda module, _: isinstance(module, torch.nn.Linear | torch.nn.Embedding))
        unwrap_tensor_subclass(model)

    torch.export.save(pretrained.cached_language_model(decoding.NAME, blocks, prepare=prepare), path)
    return path


def main(scratch, fixture, blocks):
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool

    source = fixtures.path(fixture)
    ways = {"float32": (source,)}
    for bits in (8, 4):
        ways[f"`cast:storage=int{bits}`"] = source, f"cast:storage=int{bits}"
        ways[f"torchao, int{bits}"] = (export_with_torchao(bits, blocks, scratch / f"{bits}.pt2"),)
    files = [scratch / f"{at}.pte" for at in range(len(ways))]
    for file, (path, *passes) in zip(files, ways.values(), strict=True):
        measure.process(*measure.LOWER_MODEL, "run", path, "-o", file, *(f"-p{step}" for step in (*passes, *DECODE)))
    ids, want = decoding.float_tokens(16, 16, blocks)
    _unsafe_reset_threadpool(1)
    decoders = list(map(decoding.Decoder, files))
    errors = [float((decoder.run(ids) - want).norm() / want.norm()) for decoder in decoders]
    calls = (partial(decoder.run, ids[:, :8]) for decoder in decoders)
    speeds = [8 / seconds for seconds in measure.interleaved(*calls, rounds=3, clock=time.process_time)]
    sizes = [round(file.stat().st_size / 1e6) for file in files]
    measure.print_table(
        ["weights", "file, MB", "tokens a second", "error"], zip(ways, sizes, speeds, errors, strict=True)
    )


if __name__ == "__main__":
    with measure.scratch() as folder:
        main(Path(folder), *(("smollm2_cached", 2) if "short" in sys.argv else ("smollm2_cached_whole", 30)))
