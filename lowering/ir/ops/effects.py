"""What an op does besides computing its results. Schemas tell most of it; the lists here hold what they do not say.

An op that the table lacks is judged by its name. Where in doubt, it has the effect.
"""

from __future__ import annotations

from functools import cache

from lowering.ir.graph import Argument, Node, Value, values_in
from lowering.ir.ops import families, schemas
from lowering.ir.ops.families import aten

METADATA_ASSERT = "aten._assert_tensor_metadata.default"

KNOWN = ("aten.", "prims.", *families.NUMBER_PREFIXES, *families.QUANTIZING_PREFIXES)

# These return their operand, or a view of it, when they can, and else a copy. No schema can say that.
MAYBE_VIEWS = families.DROPOUTS | aten("""
    _autocast_to_full_precision _autocast_to_reduced_precision _unpack_dual align_as align_to cartesian_prod coalesce
    conj_physical contiguous cpu cuda einsum flatten pin_memory ravel refine_names rename reshape reshape_as
    resolve_conj resolve_neg sum_to_size to to_dense type_as _nested_get_values _nested_view_from_buffer
    _nested_view_from_jagged _cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half _cast_Int _cast_Long _cast_Short
    _saturate_weight_to_fp16 _to_cpu flatten_dense_tensors to_dense_backward to_mkldnn_backward dequantize
""")
_COPY_IF_RETYPED = ("aten.to.", "aten.type_as.", "aten.dequantize.self")
_UNDECLARED_VIEWS = families.UNSAFE_SPLITS | aten("""
    _unsafe_view atleast_1d atleast_2d atleast_3d broadcast_tensors data lift meshgrid unflatten_dense_tensors
""")
VIEWS = (schemas.packets_that_view("aten.") - MAYBE_VIEWS) | _UNDECLARED_VIEWS
_READS_LAYOUT = aten("""
    as_strided as_strided_ as_strided_copy as_strided_scatter _reshape_alias set set_ resize resize_ resize_as
    resize_as_ sym_stride sym_storage_offset stride storage_offset is_contiguous sym_is_contiguous
""")
_RANDOM_PRIMS = ("prims.normal", "prims.uniform", "prims.inductor_seed", "prims.inductor_rand")
_RANDOM_IN_TRAINING = (
    families.DROPOUTS
    | families.RECURRENT
    | aten("native_dropout rrelu rrelu_with_noise rrelu_with_noise_functional _cudnn_rnn _lstm_mps miopen_rnn")
)
_TRANSFORM_PREFIXES = ("aten.stft.", "aten.istft.", "aten.fft_", "aten._fft_")
_NOT_WRITING = ("higher_order.", "transformers.grouped_mm_fallback.")
# Norms and observers update these in training, though most of their schemas do not say so.
_STATISTICS = frozenset(["running_mean", "running_var", "running_min", "running_max", "noise"])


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
    """The operands that a node may write to. For a higher-order op, ask `Memory`."""
    if not is_known(node):
        return [] if node.op.startswith(_NOT_WRITING) else _tensors_of(node)
    if node.packet == "aten.set_data":  # the two share memory from here on, and no result shows it
        return _tensors_of(node)
    if node.op == "prims.as_strided.default":  # a view, whose schema is mistaken
        return []
    written: list[Value] = []
    read_only = _read_only_parameters(node.op)
    for position, argument in enumerate(node.arguments):
        if argument.name not in read_only and _is_written(node, position, argument):
            written += [value for value in values_in(argument.value) if value.is_tensor]
    if "moving_avg_obs" in node.op and "functional" not in node.op:
        written += [value for value in (node.arg("scale"), node.arg("zero_point")) if value not in written]
    return written


def _tensors_of(node: Node) -> list[Value]:
    return [value for value in node.operands if value.is_tensor]


@cache
def _read_only_parameters(op: str) -> frozenset[str]:
    """Nearly every argument is one of these, and needs no closer look."""
    schema = schemas.schema(op)
    if schema is None:
        return frozenset()
    return frozenset(name for name, parameter in schema.parameters.items() if not parameter.is_written) - _STATISTICS


def _is_written(node: Node, position: int, argument: Argument) -> bool:
    if argument.name in _STATISTICS and _updates_statistics(node):
        return True
    schema = schemas.schema(node.op)
    if schema is not None and argument.name in schema.parameters:
        return argument.name not in _STATISTICS and schema.parameters[argument.name].is_written
    if schema is not None and not argument.keyword and position < len(schema.parameters):  # it has no name
        return list(schema.parameters.values())[position].is_written
    if position == 0 and is_in_place(node):
        return True
    return bool(argument.keyword) and not node.op.endswith(".default")  # it may be an `out=`


def _updates_statistics(node: Node) -> bool:
    if "functional" in node.op or "no_training" in node.op or "no_update" in node.op or "backward" in node.op:
        return False
    return bool(node.arg("training", node.arg("use_input_stats", True)))


def aliased_by(node: Node) -> list[Value]:
    """The operands whose memory the node's results may share."""
    packet = node.packet
    if node.op.startswith(_COPY_IF_RETYPED) and node.operands[0].tensor.dtype is not node.result.tensor.dtype:
        return []
    if packet in ("aten.einsum", "aten.cartesian_prod"):
        operands = values_in(node.arg("tensors"))
        return operands if len(operands) == 1 else []
    if node.op == "aten.histogramdd.TensorList_bins":  # the edges that it returns are the bins that it was given
        return values_in(node.arg("bins"))
    if packet in VIEWS or packet in MAYBE_VIEWS:
        return values_in(node.arguments[0].value) if node.arguments else []
    if packet in ("aten.set_", "aten.set") or (node.op.startswith("prims.") and node.results):
        return _tensors_of(node)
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
    return _draws_numbers(packet)


@cache
def _draws_numbers(packet: str) -> bool:
    """One tagged overload speaks for all, in place or not: PyTorch leaves the tag off some."""
    forms = (*schemas.overloads(packet), *schemas.overloads(f"{packet}_"))
    return packet.startswith(_RANDOM_PRIMS) or any("random" in schema.tags for schema in forms)


def is_pure(node: Node) -> bool:
    """Whether the node only computes results, the same ones from the same operands."""
    if node.op.startswith("higher_order.") and node.subgraphs:
        inside = (inner for subgraph in node.subgraphs for inner in subgraph)
        return all(is_pure(inner) or inner.op == METADATA_ASSERT for inner in inside)
    return is_known(node) and bool(node.results) and not written_by(node) and not is_random(node)


def is_transform(node: Node) -> bool:
    """A Fourier transform works in complex numbers, even where every operand and result is real."""
    return node.op.startswith(_TRANSFORM_PREFIXES) and not node.packet.endswith(("shift", "freq"))
