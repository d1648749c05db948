"""A Qwen2.5-VL tower on a 64×64 grid, before and after `vision`, in ONNX Runtime on one thread.

The patch, merge and window sizes are the real ones (14, 2 and 112), which gives 64 windows. The tower is
narrow and has two blocks, one with windows and one with full attention, since ONNX export of the original is slow.
It is exported in the way that stock PyTorch can: eager attention, and the grid tensors as inputs.
"""

import logging
import sys
import warnings
from pathlib import Path

import torch
from transformers import Qwen2_5_VLVisionConfig, vision_utils
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

import lowering
from benchmarks import measure
from fixtures import zoo
from tests.backends import onnx_session

GRID = torch.tensor([[1, 64, 64]])
SIZES = dict(depth=2, fullatt_block_indexes=[1], hidden_size=160, num_heads=2, intermediate_size=432)


def main(with_grid_inputs):
    config = Qwen2_5_VLVisionConfig(**SIZES, out_hidden_size=256, attn_implementation="eager")
    with torch.no_grad():
        tower = zoo.randomise(Qwen2_5_VisionTransformerPretrainedModel(config)).eval()
        pixels = torch.randn(64 * 64, 3 * 2 * 14 * 14)
        expected = zoo.tensors_in(tower(pixels, GRID))
    given = {}
    if with_grid_inputs:
        given["cu_seqlens"] = vision_utils.get_vision_cu_seqlens(GRID)
        given["position_ids"] = vision_utils.get_vision_position_ids(GRID, 2)
        given["window_index"], given["cu_window_seqlens"] = vision_utils.get_vision_window_index(GRID, 2, 112, 14)
        program = torch.export.export(zoo.plain(tower), (pixels, GRID), given)
    else:
        program = lowering.export_tower(tower, GRID, pixels)
    arrays = {name: x.numpy() for name, x in {"hidden_states": pixels, "grid_thw": GRID, **given}.items()}
    with measure.scratch() as folder:
        before, after = Path(folder, "before.pt2"), Path(folder, "after.pt2")
        torch.export.save(program, before)
        lowering.save(lowering.lower(before, "vision"), after)
        nodes = [sum(1 for _ in lowering.load(path).graph.walk()) for path in (before, after)]
        sessions = [onnx_session(path) for path in (before, after)]

    def runner(session):
        return lambda: session.run(None, {formal.name: arrays[formal.name] for formal in session.get_inputs()})

    runs = list(map(runner, sessions))
    errors = [max(float(abs(a - b.numpy()).max()) for a, b in zip(run(), expected, strict=True)) for run in runs]
    times = [seconds * 1e3 for seconds in measure.interleaved(*runs, rounds=10)]
    rows = [*zip(("before", "after"), nodes, times, errors, strict=True)]
    ratios = ("after / before", nodes[1] / nodes[0], times[1] / times[0], "")
    measure.print_table(("", "nodes", "ONNX Runtime, ms", "largest error"), [*rows, ratios])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    main("--grid-inputs" in sys.argv)
