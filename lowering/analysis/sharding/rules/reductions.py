"""Reductions, norms, and other ops that work along some dims."""

from __future__ import annotations

from lowering.analysis.sharding.rules.kinds import Gate, Labels, Rule
from lowering.analysis.sharding.rules.table import all_but, along, dims_of, einsum, labelled, rank_of, rule
from lowering.ir.graph import Node
from lowering.ir.ops import families


@rule("""
    sum mean amax amin aminmax max min argmax argmin all any prod var std var_mean std_mean logsumexp nansum
    linalg_vector_norm linalg_norm norm count_nonzero median
""")
def reduction(node: Node) -> Rule:
    rank = rank_of(node)
    given = node.arg("dim", None)
    dims = range(rank) if given in (None, ()) else dims_of(given, rank)
    kept = [label for label in all_but(rank, dims) if label is not None or node.results[0].tensor.rank == rank]
    summed = dims if node.packet in families.SUMS else ()
    return labelled(node, [all_but(rank), *[kept] * len(node.results)], summed)


@rule("softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp")
@rule("sort argsort topk diff fft_fft fft_ifft fft_rfft fft_irfft _fft_r2c _fft_c2r _fft_c2c")
def along_dim(node: Node) -> Rule:
    return along(node, node.arg("dim", -1))


@rule("glu")
def glu(node: Node) -> Rule:
    return Gate(*dims_of(node.arg("dim"), rank_of(node)))


@rule("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift fft_ifftshift")
def transform(node: Node) -> Rule:
    dims = node.arg("dim")
    return along(node, tuple(range(rank_of(node))) if dims is None else dims)


@rule("flip roll")
def along_dims(node: Node) -> Rule:
    return along(node, node.arg("dims", ()) or tuple(range(rank_of(node))))


@rule("max_pool1d avg_pool1d adaptive_avg_pool1d")
@rule("max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d")
@rule("max_pool3d max_pool3d_with_indices avg_pool3d adaptive_avg_pool3d _adaptive_avg_pool3d")
def pool(node: Node) -> Rule:
    count = int(node.packet.partition("pool")[2][0])  # the 2 of max_pool2d
    return along(node, tuple(range(-count, 0)))


@rule("tril triu pixel_shuffle pixel_unshuffle")
def along_last(node: Node) -> Rule:
    return along(node, (-3, -2, -1) if "pixel" in node.op else (-2, -1))


@rule("""
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
""")
def along_space(node: Node) -> Rule:
    return along(node, tuple(range(2, rank_of(node))))


@rule("pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d")
def pad(node: Node) -> Rule:
    is_constant = node.packet in ("aten.pad", "aten.constant_pad_nd") and node.arg("mode", "constant") == "constant"
    return along(node, tuple(-1 - at // 2 for at, width in enumerate(node.arg(1)) if width != 0 or not is_constant))


@rule("layer_norm native_layer_norm rms_norm _fused_rms_norm")
def layer_norm(node: Node) -> Rule:
    rank = rank_of(node)
    labels = all_but(rank, range(rank - len(node.arg("normalized_shape")), rank))
    return einsum(node, {0: labels, "weight": (), "bias": ()}, [labels] * len(node.results))


@rule("group_norm native_group_norm")
def group_norm(node: Node) -> Rule:
    groups = node.arg("num_groups", None) or node.arg("group")
    image: Labels = ["b", "g", *[None] * (rank_of(node) - 2)]
    results = [image, ["b", "g"], ["b", "g"]][: len(node.results)]
    return einsum(node, {0: image, "weight": ["g"], "bias": ["g"]}, results, divides={"g": groups})


@rule("batch_norm _native_batch_norm_legit_no_training instance_norm")
def batch_norm(node: Node) -> Rule | None:
    if node.arg("training", False) or any(value.tensor.shape != (0,) for value in node.results[1:]):
        return None
    rank = rank_of(node)
    image = all_but(rank, range(2, rank) if node.packet == "aten.instance_norm" else ())
    operands: dict[str | int, Labels] = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], [1])
    return einsum(node, {0: image, **operands}, [image, *[[None]] * (len(node.results) - 1)])
