"""A Qwen2.5-VL tower on a 64×64 grid, before and after `vision`, in ONNX Runtime on one thread.

The patch, merge and window sizes are the real ones (14, 2 and 112), which gives 64 windows. The tower is narrow,
has eager attention, and has two blocks with windows to one with full attention, where the real one has seven.
It is exported by `export_tower`. With `--grid-inputs` it is exported as stock PyTorch can, with the grid tensors as
inputs; that takes minutes. A second table has the nodes of the same tower with SDPA, which has fewer for each window.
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
SIZES = dict(depth=3, fullatt_block_indexes=[2], hidden_size=160, num_heads=2, intermediate_size=432)


@torch.no_grad()
def make_tower(attention):
    config = Qwen2_5_VLVisionConfig(**SIZES, out_hidden_size=256, attn_implementation=attention)
    return zoo.randomise(Qwen2_5_VisionTransformerPretrainedModel(config)).eval()


def lowered(program, folder):
    """The files before and after, and their counts of nodes."""
    paths = Path(folder, "before.pt2"), Path(folder, "after.pt2")
    torch.export.save(program, paths[0])
    lowering.save(lowering.lower(paths[0], "vision"), paths[1])
    return paths, [lowering.load(path).graph.node_count for path in paths]


def main(with_grid_inputs):
    tower, pixels = make_tower("eager"), torch.randn(64 * 64, 3 * 2 * 14 * 14)
    with torch.no_grad():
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
        paths, nodes = lowered(program, folder)
        sessions = list(map(onnx_session, paths))
        _, (before, after) = lowered(lowering.export_tower(make_tower("sdpa"), GRID, pixels), folder)

    def runner(session):
        return lambda: session.run(None, {formal.name: arrays[formal.name] for formal in session.get_inputs()})

    runs = list(map(runner, sessions))
    errors = [max(float(abs(a - b.numpy()).max()) for a, b in zip(run(), expected, strict=True)) for run in runs]
    times = [seconds * 1e3 for seconds in measure.interleaved(*runs, rounds=5)]
    rows = [*zip(("before", "after"), nodes, times, errors, strict=True)]
    ratios = ("after / before", nodes[1] / nodes[0], times[1] / times[0], "")
    measure.print_table(("", "nodes", "ONNX Runtime, ms", "largest error"), [*rows, ratios])
    print()
    measure.print_table(("with SDPA", "before", "after", "after / before"), [("nodes", before, after, after / before)])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    main("--grid-inputs" in sys.argv)
