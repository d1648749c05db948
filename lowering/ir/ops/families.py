"""Ops that do the same kind of thing. A family is a set of packets, as in `node.packet in RESHAPES | SQUEEZES`.

No family holds a view's `_copy` form, which ExecuTorch's Edge dialect uses: `with_copies` adds them. Combine families
once, in a constant, and not for each node.
"""

from __future__ import annotations

from lowering.ir.ops.schemas import overloads, packets_from

Family = frozenset[str]


def aten(names: str) -> Family:
    """`aten("add mul.Tensor")` is {"aten.add", "aten.mul.Tensor"}."""
    return frozenset(f"aten.{name}" for name in names.split())


def with_copies(family: Family) -> Family:
    """Add the `_copy` form of each view that has one. (`index_copy` is no form of `index`, and is not added.)"""
    copies = (f"{packet}_copy" for packet in family)
    return family | {copy for copy in copies if any("view_copy" in schema.tags for schema in overloads(copy))}


def functional_overloads(family: Family) -> Family:
    """The overloads that write to nothing, to hold `node.op` against."""
    return frozenset(schema.op for packet in family for schema in overloads(packet) if not schema.is_mutable)


# Layers
LINEARS = aten("linear addmm mm")
BATCHED_PRODUCTS = aten("matmul bmm baddbmm")
MATRIX_PRODUCTS = LINEARS | BATCHED_PRODUCTS | aten("einsum")
CONVOLUTIONS = aten("conv1d conv2d conv3d convolution")  # the last may be transposed, by an argument
TRANSPOSED_CONVOLUTIONS = aten("conv_transpose1d conv_transpose2d conv_transpose3d")
ALL_CONVOLUTIONS = packets_from("aten.conv", "aten._convolution")  # with private forms and gradients
EMBEDDINGS = aten("embedding embedding_bag")
NORMS = packets_from(  # with their statistics and gradients
    *(
        f"aten.{form}{kind}_norm"
        for form in ("", "native_", "_native_")
        for kind in ("layer", "rms", "group", "batch", "instance")
    )
)
ATTENTION = aten("scaled_dot_product_attention")
SOFTMAXES = aten("softmax _softmax _safe_softmax")
CLAMPS = aten("relu relu6 hardtanh clamp")
DROPOUTS = aten("dropout alpha_dropout feature_dropout feature_alpha_dropout")
RECURRENT = aten("lstm gru rnn_tanh rnn_relu")
SUMS = aten("sum mean")
TRANSFORMS = (packets_from("aten.fft_", "aten._fft_") | aten("stft istft")) - aten(
    "fft_fftshift fft_ifftshift fft_fftfreq fft_rfftfreq"
)

# Ops that move elements, and compute none
RESHAPES = aten("view _unsafe_view reshape flatten unflatten")  # `view` has the overloads of BITCASTS too
IMPLIED_RESHAPES = aten("view_as reshape_as ravel")  # no argument gives sizes or dims
SQUEEZES = aten("squeeze unsqueeze")
PERMUTATIONS = aten("permute transpose swapaxes swapdims mT t numpy_T movedim moveaxis")
EXPANSIONS = aten("expand expand_as broadcast_to")
SLICES = aten("slice narrow")
SELECTIONS = aten("select unbind")
SPLITS = aten("split split_with_sizes chunk tensor_split")
UNSAFE_SPLITS = aten("unsafe_split unsafe_split_with_sizes unsafe_chunk")
CONCATENATIONS = aten("cat concat concatenate")
JOINS = CONCATENATIONS | aten("stack")

# Ops that keep the shape
ALIASES = aten("alias detach")
CLONES = aten("clone contiguous")
CASTS = aten("to _to_copy")
CONJUGATIONS = aten("_conj conj adjoint mH matrix_H")  # the last three also transpose

# Each element of a result is one of an operand's, or a number among the arguments (unless the call accumulates).
MOVES = with_copies(
    RESHAPES | IMPLIED_RESHAPES | SQUEEZES | PERMUTATIONS | EXPANSIONS | SLICES | SELECTIONS | SPLITS | JOINS | ALIASES
) | CLONES | aten("""
    lift_fresh_copy repeat tile flip roll diagonal unfold tril triu pad constant_pad_nd where masked_fill masked_select
    index index_select gather take take_along_dim embedding index_put index_copy index_fill scatter slice_scatter
    select_scatter masked_scatter meshgrid broadcast_tensors pixel_shuffle pixel_unshuffle
""")  # fmt: skip

SIZE_QUERIES = aten("sym_size sym_stride sym_numel sym_storage_offset")
UNINITIALIZED = packets_from("aten.empty", "aten.new_empty")

# Families of overloads, to hold `node.op` against
BITCASTS = aten("view.dtype view_copy.dtype")
_QDQ_FORMS = (
    "quantized_decomposed.{}_per_tensor.default",
    "quantized_decomposed.{}_per_tensor.tensor",
    "quantized_decomposed.{}_per_tensor.tensor2",
    "quantized_decomposed.{}_per_channel.default",
    "quantized_decomposed.{}_per_token.default",
    "quantized_decomposed.{}_per_channel_group.default",
    "torchao.{}_affine.default",
    "torchao.{}_affine_float8_non_decomposed.default",
    "torchao.{}_affine_float8.default",
)
QUANTIZE = frozenset(form.format("quantize") for form in _QDQ_FORMS)
DEQUANTIZE = frozenset(form.format("dequantize") for form in _QDQ_FORMS)
QDQ = QUANTIZE | DEQUANTIZE

# Groups that other libraries and releases add to, for `node.op.startswith`
QUANTIZING_PREFIXES = ("quantized_decomposed.", "torchao.")
NUMBER_PREFIXES = ("_operator.", "math.", "torch.sym_", "torch._sym_")
CHECK_PREFIXES = ("aten._assert_", "aten.sym_constrain_range")
