"""`torch.export.save` knows no schema for an op of ExecuTorch's Edge dialect, and leaves its arguments unnamed.

The names of the Core ATen and quantization ops are supplied here, so that passes can read such a node like any
other. A test holds them against PyTorch's registry.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from lowering.ir.graph import Argument, op_of

_SCHEMAS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d: self output_size
    _cdist_forward: x1 x2 p compute_mode
    _conj_copy _local_scalar_dense _neg_view_copy _to_copy abs acos acosh alias alias_copy any.default asin asinh: self
    atan atanh bitwise_not ceil clone cos cosh detach_copy erf exp expm1 floor gelu isinf isnan lift_fresh_copy: self
    log log10 log1p log2 logical_not mean.default neg nonzero prod.default reciprocal relu round rsqrt sigmoid: self
    sign sin sinh sqrt squeeze_copy.default sym_numel sym_storage_offset t_copy tan tanh trunc: self
    view_as_complex_copy view_as_real_copy: self
    _embedding_bag: weight indices offsets scale_grad_by_freq mode sparse per_sample_weights include_last_offset
        padding_idx
    _fft_c2r: self dim normalization last_dim_size
    _fft_r2c: self dim normalization onesided
    _log_softmax _softmax: self dim half_to_float
    _native_batch_norm_legit.default: input weight bias running_mean running_var training momentum eps
    _native_batch_norm_legit.no_stats: input weight bias training momentum eps
    _native_batch_norm_legit_no_training: input weight bias running_mean running_var momentum eps
    _pdist_forward: self p
    _reshape_alias_copy: self size stride
    expand expand_copy resize_ view view_copy.default: self size
    add.Scalar sub.Scalar: self other alpha
    add.Tensor atan2 bitwise_and bitwise_or bitwise_xor div eq fmod ge gt le logical_and logical_or: self other
    logical_xor lt maximum minimum mul ne remainder sub.Tensor: self other
    addmm: self mat1 mat2
    amax amin any.dim any.dims argmax argmin max mean.dim min prod.dim_int sum: self dim keepdim
    arange: start end step
    as_strided as_strided_copy: self size stride storage_offset
    avg_pool1d: self kernel_size stride padding ceil_mode count_include_pad
    avg_pool2d avg_pool3d: self kernel_size stride padding ceil_mode count_include_pad divisor_override
    bmm mm: self mat2
    cat: tensors dim
    choose_qparams choose_qparams_symmetric: input quant_min quant_max eps dtype
    choose_qparams_affine: input mapping_type block_size target_dtype quant_min quant_max eps scale_dtype
        zero_point_dtype keepdim
    choose_qparams_per_token choose_qparams_per_token_asymmetric: input dtype
    clamp: self min max
    col2im: self output_size kernel_size dilation padding stride
    constant_pad_nd: self pad value
    conv1d conv2d: input weight bias stride padding dilation groups
    convolution: input weight bias stride padding dilation transposed output_padding groups
    copy: self src non_blocking
    cumsum squeeze squeeze_copy.dim squeeze_copy.dims sym_size sym_stride unbind_copy unsqueeze unsqueeze_copy: self dim
    var.correction: self dim
    dequantize_affine: input block_size scale zero_point input_dtype quant_min quant_max output_dtype
    dequantize_affine_float8_non_decomposed: tensor scale output_dtype
    dequantize_per_channel quantize_per_channel: input scales zero_points axis quant_min quant_max dtype
    dequantize_per_channel_group: input scales zero_points quant_min quant_max dtype group_size output_dtype
    dequantize_per_tensor quantize_per_tensor: input scale zero_point quant_min quant_max dtype
    dequantize_per_token: input scales zero_points quant_min quant_max dtype output_dtype
    diagonal diagonal_copy: self offset dim1 dim2
    elu: self alpha scale input_scale
    embedding: weight indices padding_idx scale_grad_by_freq sparse
    empty rand randn: size
    empty_strided: size stride
    fill: self value
    flip permute permute_copy: self dims
    full: size fill_value
    full_like: self fill_value
    gather index_select select select_copy: self dim index
    grid_sampler_2d: input grid interpolation_mode padding_mode align_corners
    hardtanh: self min_val max_val
    index: self indices
    index_put: self indices values accumulate
    leaky_relu: self negative_slope
    linear: input weight bias
    masked_scatter: self mask source
    max_pool2d_with_indices max_pool3d_with_indices: self kernel_size stride padding dilation ceil_mode
    narrow_copy: self dim start length
    native_dropout: input p train
    native_group_norm: input weight bias N C HxW group eps
    native_layer_norm: input normalized_shape weight bias eps
    pow: self exponent
    quantize_affine: input block_size scale zero_point output_dtype quant_min quant_max
    quantize_affine_float8_non_decomposed: tensor scale float8_dtype
    quantize_per_channel_group: input scales zero_points quant_min quant_max dtype group_size
    quantize_per_token: input scales zero_points quant_min quant_max dtype
    randperm: n
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d: self padding
    repeat: self repeats
    scalar_tensor: s
    scaled_dot_product_attention: query key value attn_mask dropout_p is_causal
    scatter.src scatter_add: self dim index src
    scatter.value: self dim index value
    scatter_reduce: self dim index src reduce
    select_scatter: self src dim index
    slice slice_copy: self dim start end step
    slice_scatter: self src dim start end step
    sort: self dim descending
    split_copy: self split_size dim
    split_with_sizes split_with_sizes_copy: self split_sizes dim
    sym_is_contiguous: self memory_format
    topk: self k dim largest sorted
    transpose_copy: self dim0 dim1
    unfold_copy: self dimension size step
    upsample_bilinear2d: input output_size align_corners scale_factors
    upsample_nearest2d: input output_size scale_factors
    var.dim: self dim unbiased keepdim
    view_copy.dtype: self dtype
    where: condition self other
"""


class Implied(str):
    """A name that the file leaves out, and that is left out again when it is written."""

    __slots__ = ()


@cache
def _table() -> dict[str, list[Implied]]:
    """A line that is indented further goes on from the one above."""
    rows = (line.split(":") for line in _SCHEMAS.replace("\n" + " " * 8, " ").strip().splitlines())
    return {op: list(map(Implied, names.split())) for ops, names in rows for op in ops.split()}


def names_of(op: str) -> Sequence[Implied]:
    """Of the op's positional arguments; empty if it is not in the table."""
    namespace, _, name = op.partition(".")
    if namespace == "dim_order_ops":
        return _table()["clone"]
    if namespace not in ("aten", "quantized_decomposed", "torchao"):
        return ()
    return _table().get(name) or _table().get(name.partition(".")[0], ())


def named(target: str, arguments: list[Argument]) -> list[Argument]:
    if not target.startswith("executorch."):
        return arguments
    pairs = zip(arguments, names_of(op_of(target)), strict=False)
    known = [argument if argument.name else argument._replace(name=name) for argument, name in pairs]
    return known + arguments[len(known) :]


def spelling(name: str) -> str:
    return "" if type(name) is Implied else name
