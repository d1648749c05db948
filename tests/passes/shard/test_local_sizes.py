"""Ops that do something else, or fail, at the smaller sizes that a rank has."""

import pytest
import torch
from torch.export import Dim

from lowering.bridge.exported import from_exported
from lowering.ir import storage
from tests.passes.shard.checks import partition, simulate
from tests.passes.shard.ranks import judge_ranks
from tests.programs import Function, export


def quantizer(blocks, keepdim=False):
    import torchao  # noqa: F401

    ops = torch.ops.torchao

    def function(x):
        scale, zero = ops.choose_qparams_affine(x, "ASYMMETRIC", blocks, torch.int8, keepdim=keepdim)
        stored = ops.quantize_affine(x, blocks, scale, zero, torch.int8)
        return scale, zero, scale * scale.sum(0), ops.dequantize_affine(stored, blocks, scale, zero, torch.int8)

    return function


@pytest.mark.parametrize(
    ("shape", "blocks", "keepdim", "mesh", "layout"),
    [
        ((4, 64), (1, 32), False, "a2", ["", "a"]),
        ((4, 64), (1, 32), True, "a2", ["", "a"]),
        ((4, 64), (2, 64), False, "a2", ["a", ""]),
        ((2, 64), (1, 64), False, "a2", ["a", ""]),
        ((4, 64), (2, 32), False, "a2+b2", ["a", "b"]),
    ],
)
def test_a_rank_may_hold_one_block(shape, blocks, keepdim, mesh, layout, tmp_path):
    function, args = quantizer(blocks, keepdim), (torch.randn(shape),)
    changes = partition(export(function, args, tmp_path / "a.pt2"), tmp_path / "ranks", mesh, {"args_0": layout})
    assert not any("needs" in collective["cause"] for collective in changes.data["collectives"])
    judge_ranks(tmp_path / "ranks", [(args, {})], [function(*args)], imports=["torchao"])


def test_a_rank_may_hold_one_block_in_some_calls(tmp_path):
    quantize = quantizer((4,))

    def function(x):
        return quantize(x.flatten())

    source = export(function, (torch.randn(6, 4),), tmp_path / "a.pt2", dynamic=[{0: Dim.DYNAMIC}])
    partition(source, tmp_path / "ranks", "a2", {"args_0": ["a", ""]})
    inputs = [torch.randn(rows, 4) for rows in (2, 5)]
    judge_ranks(tmp_path / "ranks", [((x,), {}) for x in inputs], list(map(function, inputs)), imports=["torchao"])


@pytest.mark.parametrize(
    ("whole", "plan", "local"),
    [
        ((34, 16, 16), {"args_0": ["a", ""]}, (17, 16, 16)),
        ((32, 16, 16), {"args_0": ["a", ""]}, (32, 16, 16)),
        ((32, 16, 16), {"args_0": ["", "a"]}, (32, 8, 16)),
        ((32, 24, 16), {"args_0": ["", "a"]}, (32, 24, 16)),
        ((32, 16, 16), {"args_1": ["", "a"]}, (32, 16, 8)),
        ((32, 16, 8), {"args_1": ["", "a"]}, (32, 16, 8)),
        ((4, 6, 6), {"args_0": ["", "a"]}, (4, 3, 6)),  # the whole does not run on CUDA either
    ],
)
def test_an_integer_product_keeps_the_sizes_that_cuda_needs(whole, plan, local, tmp_path):
    args = tuple(torch.randint(-128, 128, shape, dtype=torch.int8) for shape in (whole[:2], whole[1:]))
    partition(export(torch._int_mm, args, tmp_path / "a.pt2"), tmp_path / "ranks", "a2", plan)
    (node,) = (node for node in storage.load(tmp_path / "ranks" / "rank1.pt2").graph if "_int_mm" in node.op)
    assert (node.arg(0).tensor.shape[0], *node.arg(1).tensor.shape) == local
    judge_ranks(tmp_path / "ranks", [(args, {})], [torch._int_mm(*args)])


def test_a_dim_with_one_entry_on_each_rank_is_neither_squeezed_nor_broadcast():
    def function(x, w):
        return (
            x.squeeze(),
            x.squeeze(0).squeeze((0, 1)),
            x * w,
            x.expand(3, -1, -1, -1),
            x.flatten(1) @ w,
            torch.prelu(x, w[0]),
            x.var(1),
            x[0, :, 0].outer(w[0]),
            x.transpose(0, 1).contiguous().add_(1),
            x.mean(0),
        )

    args = torch.randn(2, 2, 1), torch.randn(2, 2)
    program = from_exported(torch.export.export(Function(function), args))
    for layout in (["a", "", ""], ["", "a", ""]):
        torch.testing.assert_close(simulate(program, args, "a2", {"args_0": layout})[0], list(function(*args)))
