"""Each rule, with each dim of each operand split in turn, evenly and unevenly, against eager PyTorch."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch.nn import functional as F

import fixtures
import lowering
from lowering.analysis.sharding.rules import indexing
from lowering.bridge.exported import from_exported
from lowering.errors import BadInput
from lowering.ir import storage
from tests.judge import run_stock
from tests.passes.shard.checks import QUANTIZED, collectives, shard, simulate, split_dims
from tests.programs import Function, export

ORDER = torch.tensor([3, 0, 0, 2])
CUBE, IMAGE, HEADS = (4, 6, 8), (4, 6, 4, 4), (2, 4, 6, 4)


def quantized(x, scales):
    ops, arguments = torch.ops.quantized_decomposed, (scales.abs(), None, 1, -127, 127, torch.int8)
    return ops.dequantize_per_channel(
        ops.quantize_per_channel(x * 9, scales.abs(), torch.zeros_like(scales).long(), *arguments[2:]), *arguments
    )


def experts(x, w):
    """The op takes only bfloat16, in which small whole numbers are exact."""
    return torch._grouped_mm(x.round().bfloat16(), w.round().bfloat16(), torch.tensor([1, 4]).int())


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, k, v, **options)


# A function, the shapes of its operands, and the dims of the first that pass through it with no gather before the end.
CASES = {
    "broadcast": (lambda a, b, c: torch.where(a > b, a * c, b), [CUBE, (6, 1), (8,)], {0, 1, 2}),
    "linear": (F.linear, [CUBE, (10, 8), (10,)], {0, 1, 2}),
    "addmm": (lambda a, b, c: torch.addmm(c, a, b, beta=0.5, alpha=2), [(4, 6), (6, 8), (8,)], {0, 1}),
    "matmul": (torch.matmul, [CUBE, (1, 8, 4)], {0, 1, 2}),
    "matvec": (lambda a, b: (a @ b, b @ a.mT), [CUBE, (8,)], {0, 1, 2}),
    "einsum": (lambda a, b: torch.einsum("b...k,bkn->n...", a, b), [CUBE, (4, 8, 6)], {0, 1, 2}),
    "experts": (experts, [(4, 16), (2, 16, 48)], {1}),
    "conv": (lambda x, w, b: F.conv2d(x, w, b, padding=1), [IMAGE, (8, 6, 3, 3), (8,)], {0, 1}),
    "grouped_conv": (lambda x, w, b: F.conv2d(x, w, b, groups=2), [IMAGE, (8, 3, 1, 1), (8,)], {0, 1}),
    "transposed_conv": (lambda x, w, b: F.conv_transpose1d(x, w, b, 2), [CUBE, (6, 4, 2), (4,)], {0, 1}),
    "attention": (lambda q, k, v, m: attend(q, k, v, attn_mask=m), [HEADS, HEADS, HEADS, (6, 6)], {0, 1, 2}),
    "causal": (lambda q, k: attend(q, k, k, is_causal=True, enable_gqa=True), [HEADS, (2, 2, 6, 4)], {0, 1}),
    "embedding": (lambda w: F.embedding(ORDER * 2, w, padding_idx=0), [(7, 4)], {0, 1}),
    "layer_norm": (lambda x, w: F.rms_norm(F.layer_norm(x, (8,), w, w), (8,), w), [CUBE, (8,)], {0, 1}),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), [IMAGE, (6,)], {0, 1}),
    "batch_norm": (lambda x, w: F.batch_norm(x, w, w.exp(), w, w), [CUBE, (6,)], {0, 1, 2}),
    "sums": (lambda x: (x.sum(1), x.mean((0, 2), keepdim=True), x.mean()), [CUBE], {0, 1, 2}),
    "extremes": (lambda x: (*x.max(1), x.amin(1, True), x.var(1), x.logsumexp(1)), [CUBE], {0, 2}),
    "scans": (lambda x: x.softmax(1).cumsum(1).flip(1).roll(1, 1).topk(2, 1).values, [CUBE], {0, 2}),
    "fourier": (lambda x: torch.fft.irfft2(torch.fft.fftshift(torch.fft.rfftn(x, dim=(1, 2)), 1)), [CUBE], {0}),
    "reshape": (lambda x: x.permute(2, 0, 1).reshape(2, 4, 24).unsqueeze(1).squeeze(), [CUBE], {0, 1, 2}),
    "repeat": (lambda x: x[:, None].expand(4, 3, 6, 8).repeat(1, 1, 2, 1).repeat_interleave(2, 3), [CUBE], {0, 2}),
    "split": (lambda x: [piece.sin() for piece in x.split([2, 6], 2)], [CUBE], {0, 1}),
    "cat": (lambda a, b: (torch.cat([a, b, a], 1), torch.stack([a, a], 2)), [CUBE, (4, 4, 8)], {0, 1, 2}),
    "slice": (lambda x: (x[:, 1::2], x[:, 3], x.narrow(1, 2, 4), *x.unbind(1)), [CUBE], {0, 2}),
    "gates": (lambda x, y: (F.glu(x, 1), y[..., 1::2] * y[..., :-1:2]), [CUBE, (2, 12)], {0, 2}),
    "index": (lambda x: (x[:, ORDER], x.index_select(1, ORDER), x.gather(1, x.argsort(1))), [CUBE], {0, 2}),
    "scatter": (lambda x, y: x.index_add(1, ORDER, y).slice_scatter(y, 1, 1, 5), [CUBE, (4, 4, 8)], {0, 2}),
    "image": (lambda x: F.interpolate(F.max_pool2d(F.pad(x, (1, 1, 0, 2)), 2), scale_factor=2), [IMAGE], {0, 1}),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(2, (4, 2))) * 1j), [CUBE], {0, 1, 2}),
    "quantize": (quantized, [CUBE, (6,)], {0, 1, 2}),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_every_split_of_an_operand_gives_the_eager_result(name):
    function, shapes, passing = CASES[name]
    args = tuple(map(torch.randn, shapes))
    program = from_exported(torch.export.export(Function(function), args))
    expected = torch.utils._pytree.tree_leaves(function(*args))
    passed = set()
    for at, shape in enumerate(shapes):
        for dim, ranks in ((dim, ranks) for dim, size in enumerate(shape) for ranks in (2, 3) if size >= ranks):
            layout = ["a" if axis == dim else "" for axis in range(len(shape))]
            outputs, changes = simulate(program, args, f"a{ranks}", {f"args_{at}": layout})
            torch.testing.assert_close(outputs, expected, msg=lambda text, case=(at, dim, ranks): f"{case}: {text}")
            assert not changes.left
            causes = [row["cause"] for row in changes.data["collectives"]]
            if (at, ranks) == (0, 2) and causes and not any(" needs " in cause for cause in causes):
                passed.add(dim)
    assert passed == passing


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("take_along_dim", lambda x: x.take_along_dim(ORDER)),
        ("_grouped_mm", lambda x: torch._grouped_mm(*[x.round().bfloat16()] * 2, torch.tensor([8]).int())),
    ],
)
def test_a_call_that_its_rule_declines_gets_whole_operands(op, function):
    args = (torch.randn(8, 8),)
    program = from_exported(torch.export.export(Function(function), args))
    outputs, changes = simulate(program, args, "a2", {"args_0": ["a", ""]})
    assert [name.split(".")[1] for name in changes.data["without_rule"]] == [op]
    torch.testing.assert_close(outputs, [function(*args)])


@pytest.fixture
def gathering(tmp_path):
    return export(Function(lambda x: x.gather(1, ORDER[None])), (torch.randn(4, 4),), tmp_path / "a.pt2")


@pytest.mark.parametrize("slip", [IndexError, KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError])
def test_a_bug_in_a_rule_is_not_taken_for_a_limit(slip, gathering, monkeypatch):
    def along(node, dims):
        raise slip("a bug")

    monkeypatch.setattr(indexing, "along", along)
    with pytest.raises(slip, match="a bug"):
        shard(gathering, "a2")


def test_a_rule_that_trips_on_a_malformed_file_blames_the_file(gathering):
    program = storage.load(gathering)
    (node,) = (node for node in program.graph if node.packet == "aten.gather")
    node.arguments = [argument for argument in node.arguments if argument.name != "dim"]
    storage.save(program, gathering)
    with pytest.raises(BadInput, match=r"malformed: .*gather.* is not given its argument dim"):
        lowering.lower(gathering, "shard:mesh=a2")


@pytest.mark.parametrize("layout", [["a+b", "", ""], ["b", "", "a"], ["", "a", "b"], ["", "", "b+a"]], ids=str)
def test_two_axes_may_split_two_dims_or_one(layout):
    def function(x, w):
        y = F.linear(x.sin(), w, w[:, 0])
        return y.softmax(0), y.mean((1, 2)), x.cos().flatten().cumsum(0)

    args = torch.randn(CUBE), torch.randn(4, 8)
    program = from_exported(torch.export.export(Function(function), args))
    outputs, changes = simulate(program, args, "a2+b2", {"args_0": layout})
    assert {row["axis"] for row in changes.data["collectives"]} == {"a", "b"}
    torch.testing.assert_close(outputs, list(function(*args)))


@pytest.mark.parametrize(
    ("name", "imports"),
    [("q_block_static", QUANTIZED), ("q_block_dynamic", QUANTIZED), ("q_affine_block", ("torchao",))],
    ids=["static", "dynamic", "affine"],
)
def test_scales_are_split_with_their_weights(name, imports):
    for module in imports:
        __import__(module)
    args = (torch.randn(2, 8, 32),)
    plan = {"qkv": "colwise", "out": "rowwise", "up": "colwise", "down": "rowwise"}
    outputs, changes = simulate(storage.load(fixtures.path(name)), args, "tp2", plan)
    assert len(split_dims(changes)) >= 8
    assert collectives(changes).count("all_reduce") == 2
    torch.testing.assert_close([outputs], run_stock(fixtures.path(name), [(args, {})], imports))
