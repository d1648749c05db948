"""What an op does besides computing its results, told from its name so that no torch is needed.

A test holds these tables against PyTorch's registry. Where in doubt, an op has the effect.
"""

from __future__ import annotations

from functools import cache

from lowering.ir.graph import Node, Value, values_in

METADATA_ASSERT = "aten._assert_tensor_metadata.default"

KNOWN = ("aten.", "prims.", "_operator.", "math.", "torch.sym_", "torch._sym_", "quantized_decomposed.", "torchao.")


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten.{name}" for name in names.split())


VIEWS = _aten("""
    _conj _fw_primal _indices _make_dual _neg_view _reshape_alias _sparse_broadcast_to _unsafe_view _values adjoint
    alias as_strided broadcast_to ccol_indices chunk col_indices conj crow_indices data detach diagonal dsplit expand
    expand_as hsplit imag indices lift lift_fresh linalg_diagonal mH mT matrix_H moveaxis movedim narrow numpy_T
    permute positive real row_indices select slice slice_inverse split split_with_sizes squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unfold unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze values
    view view_as view_as_complex view_as_real vsplit atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid
    unflatten_dense_tensors
""")
# These return their operand, or a view of it, when they can.
MAYBE_VIEWS = _aten("""
    _autocast_to_full_precision _autocast_to_reduced_precision _unpack_dual align_as align_to alpha_dropout
    cartesian_prod coalesce conj_physical contiguous cpu cuda dropout einsum feature_alpha_dropout feature_dropout
    flatten pin_memory ravel refine_names rename reshape reshape_as resolve_conj resolve_neg sum_to_size to to_dense
    type_as _nested_get_values _nested_view_from_buffer _nested_view_from_jagged _cast_Byte _cast_Char _cast_Double
    _cast_Float _cast_Half _cast_Int _cast_Long _cast_Short _saturate_weight_to_fp16 _to_cpu flatten_dense_tensors
    to_dense_backward to_mkldnn_backward dequantize
""")
_CASTS = ("aten.to.", "aten.type_as.", "aten.dequantize.self")
_READS_LAYOUT = _aten("""
    as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias set set_ resize resize_ resize_as
    resize_as_ sym_stride sym_storage_offset stride storage_offset is_contiguous sym_is_contiguous
""")
_RANDOM = _aten("""
    _fused_dropout _sample_dirichlet _standard_gamma bernoulli binomial cauchy exponential geometric log_normal
    multinomial normal normal_functional poisson rand rand_like randint randint_like randn randn_like random randperm
    uniform _cudnn_init_dropout_state _fill_mem_eff_dropout_mask _nested_tensor_softmax_with_shape
""")
_RANDOM_PRIMS = ("prims.normal", "prims.uniform", "prims.inductor_seed", "prims.inductor_rand")
_RANDOM_IN_TRAINING = _aten("""
    alpha_dropout dropout feature_alpha_dropout feature_dropout native_dropout rrelu rrelu_with_noise
    rrelu_with_noise_functional gru lstm rnn_relu rnn_tanh _cudnn_rnn _lstm_mps miopen_rnn
""")
_TRANSFORMS = ("aten.stft.", "aten.istft.", "aten.fft_", "aten._fft_")
_NOT_WRITING = ("higher_order.", "transformers.grouped_mm_fallback.")
_STATISTICS = ("running_mean", "running_var", "running_min", "running_max", "noise")
_READ_ONLY_KEYWORDS = frozenset(
    """weight bias attn_mask window sorter prepend append correction fweights aweights spacing atol rtol grad_scale
    found_inf lr seqused_k alibi_slopes""".split()
)
# These write to operands that their names do not tell of, so they are taken to write to all.
_WRITE_ANY = _aten("""
    _amp_foreach_non_finite_check_and_unscale_ _amp_update_scale_ _cummax_helper _cummin_helper
    _flash_attention_forward_no_dropout_inplace _fused_adagrad_ _fused_adam_ _fused_adamw_ _fused_sgd_ record_stream
    retain_grad set_data
""") | {"prims.copy_to", "prims.resize"}
_OUT_WRITES_ANY = _aten("""
    _amp_foreach_non_finite_check_and_unscale _amp_update_scale _fused_adagrad _fused_adam _fused_adamw _fused_sgd
    fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation
""")


def is_known(node: Node) -> bool:
    """Whether the op is one whose effects are described here. Custom ops are not."""
    return node.op.startswith(KNOWN)


@cache
def _is_in_place(packet: str) -> bool:
    name = packet.rpartition(".")[2]
    if name.startswith("__"):
        return name.startswith("__i") and name != "__invert__"
    return name.endswith("_") and not packet.startswith("_operator.")


def is_in_place(node: Node) -> bool:
    return _is_in_place(node.packet)


def written_by(node: Node) -> list[Value]:
    """The operands that a node may write to. For a higher-order op, ask `Aliases`."""
    if not is_known(node):
        return [] if node.op.startswith(_NOT_WRITING) else [it for it in node.operands if it.is_tensor]
    if node.packet in _WRITE_ANY or (node.packet in _OUT_WRITES_ANY and node.op.endswith("out")):
        return [it for it in node.operands if it.is_tensor]
    written: list[Value] = []
    if _is_in_place(node.packet) and node.arguments:
        written += values_in(node.arguments[0].value)
    for argument in node.arguments:
        if argument.keyword and not node.op.endswith(".default") and argument.name not in _READ_ONLY_KEYWORDS:
            written += [value for value in values_in(argument.value) if value.is_tensor]  # an `out=` overload
        elif argument.name in _STATISTICS and _updates_statistics(node):
            written += values_in(argument.value)
    if "moving_avg_obs" in node.op and "functional" not in node.op:
        written += [node.arg("scale"), node.arg("zero_point")]
    return written


def _updates_statistics(node: Node) -> bool:
    if "functional" in node.op or "no_training" in node.op or "no_update" in node.op or "backward" in node.op:
        return False
    return bool(node.arg("training", node.arg("use_input_stats", True)))


def aliased_by(node: Node) -> list[Value]:
    """The operands whose memory the node's results may share."""
    packet = node.packet
    if node.op.startswith(_CASTS) and node.operands[0].tensor.dtype is not node.result.tensor.dtype:
        return []
    if packet in VIEWS or packet in MAYBE_VIEWS:
        many = packet in ("aten.einsum", "aten.cartesian_prod")
        operands = values_in(node.arg("tensors") if many else node.arguments[0].value if node.arguments else ())
        return operands[:1] if many and len(operands) == 1 else [] if many else operands
    if packet in ("aten.set_", "aten.set") or (node.op.startswith("prims.") and node.results):
        return [value for value in node.operands if value.is_tensor]
    return written_by(node)


def reads_layout(node: Node) -> bool:
    """Whether the results depend on the operand's strides and offset."""
    return node.packet in _READS_LAYOUT


def is_random(node: Node) -> bool:
    packet = node.packet.removesuffix("_")
    if packet in _RANDOM_IN_TRAINING:
        chance = node.arg("p", node.arg("dropout", 1))
        return node.arg("train", node.arg("training", False)) is not False and chance != 0
    if "attention" in packet or "_sdp_" in packet:
        return bool(node.arg("dropout_p", 0) != 0)
    return packet in _RANDOM or packet.startswith(_RANDOM_PRIMS)


def is_pure(node: Node) -> bool:
    """Whether the node only computes results, the same ones from the same operands."""
    if node.op.startswith("higher_order.") and node.subgraphs:
        inner = (it for subgraph in node.subgraphs for it in subgraph)
        return all(is_pure(it) or it.op == METADATA_ASSERT for it in inner)
    return is_known(node) and bool(node.results) and not written_by(node) and not is_random(node)


def is_transform(node: Node) -> bool:
    """A Fourier transform works in complex numbers, even where every operand and result is real."""
    return node.op.startswith(_TRANSFORMS) and not node.packet.endswith(("shift", "freq"))
