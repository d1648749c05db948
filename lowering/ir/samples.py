"""The archive's sample inputs, read and edited as inert records, leaf by leaf."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from lowering.archive.blobs import Blob, MemoryBlob
from lowering.archive.pickles import Call, Global, Storage, read_saved, write_saved
from lowering.errors import BadInput, CannotLower
from lowering.ir.codec.text import reading
from lowering.ir.codec.types import TensorCodec
from lowering.ir.graph import Value
from lowering.ir.program import Data, Program
from lowering.ir.trees import MAPPINGS, SEQUENCES, Tree, is_emptied
from lowering.ir.types import REAL_OF, Device, DType, TensorType

Leaf = Data | int | float | str | None
Retype = Callable[[TensorType], TensorType]

_STORAGES = {
    DType.uint8: "Byte", DType.int8: "Char", DType.int16: "Short", DType.int32: "Int", DType.int64: "Long",
    DType.float16: "Half", DType.float32: "Float", DType.float64: "Double", DType.bool: "Bool",
    DType.complex64: "ComplexFloat", DType.complex128: "ComplexDouble", DType.bfloat16: "BFloat16",
}  # fmt: skip
_DTYPES = {f"{name}Storage": dtype for dtype, name in _STORAGES.items()}
_REBUILD_FAKE = Global("torch._export.serde.serialize", "_reconstruct_fake_tensor")
_REBUILD_META = Global("torch._utils", "_rebuild_meta_tensor_no_storage")
_FLIP_SIGN = bytes(byte ^ 0x80 for byte in range(256))


def read(program: Program) -> dict[Value, Leaf]:
    """The sample of each user input that has a readable one."""
    if not program.samples.size:
        return {}
    found: dict[int, Any] = {}
    _collect(_root(program), program.in_tree, 0, found)
    values = program.user_inputs
    leaves = {values[position]: decode_leaf(item) for position, item in found.items()}
    return {value: leaf for value, leaf in leaves.items() if leaf is not NotImplemented}


def are_fake(program: Program) -> bool:
    """Whether the program was exported with fake tensors as inputs."""
    if not program.samples.size:
        return False
    found: dict[int, Any] = {}
    _collect(_root(program), program.in_tree, 0, found)
    return any(isinstance(item, Call) and item.function == _REBUILD_FAKE for item in found.values())


def retype_dataless(program: Program, values: Collection[Value], retype: Retype) -> dict[Value, Call]:
    """New samples for those of these inputs whose samples are fake or meta tensors, which `read` leaves out."""
    positions = {value: position for position, value in enumerate(program.user_inputs) if value in values}
    if not positions or not program.samples.size:
        return {}
    found: dict[int, Any] = {}
    _collect(_root(program), program.in_tree, 0, found)
    with reading(f"{program.label}: the sample inputs"):
        return {value: new for value, at in positions.items() if (new := _retype_dataless(found.get(at), retype))}


def _retype_dataless(item: Any, retype: Retype) -> Call | None:
    match item:
        case Call(args=(Call(args=(str(text), "latin1")) as encoded, flag)) if item.function == _REBUILD_FAKE:
            codec = TensorCodec()
            new = retype(codec.decode(text.encode()))
            return replace(item, args=(replace(encoded, args=(bytes(codec.encode(new)).decode(), "latin1")), flag))
        case Call(args=(Global(name=name), tuple(shape), tuple(strides), flag)) if item.function == _REBUILD_META:
            new = retype(TensorType(DType[name], shape, strides, 0, Device("meta", None)))
            return replace(item, args=(Global("torch", new.dtype.name), new.shape, new.strides, flag))
    return None


def types_of(leaves: Mapping[Value, Leaf]) -> dict[Value, Any]:
    """Each tensor as its type, which is all that guards and ranges ask about."""
    return {value: leaf.type if isinstance(leaf, Data) else leaf for value, leaf in leaves.items()}


def of_leaves(leaves: Collection[Leaf]) -> Blob:
    """Sample inputs for a call with these positional arguments."""
    return write_saved((tuple(map(encode_leaf, leaves)), {}))


def edit(program: Program, changed: Mapping[int, Leaf | Call], removed: Collection[int] = ()) -> Blob:
    """The sample inputs with leaves changed or removed, by position. The rest is written as it was read."""
    if not program.samples.size:
        return program.samples

    def rebuild(item: Any, tree: Tree, start: int) -> Any:
        if not any(position in changed or position in removed for position in range(start, start + tree.size)):
            return item
        if tree.type is None:
            return encode_leaf(changed[start])
        children = _children(item, tree)
        if children is None:
            raise CannotLower(
                f"the sample inputs hold a {tree.type}, which cannot be rebuilt for a changed signature",
                hint="export the model with plain tensors, tuples or dicts as its inputs",
            )
        kept = {
            key: rebuild(child, subtree, span.start)
            for child, (key, subtree, span) in zip(children, tree.spans(start), strict=True)
            if tree is program.in_tree or not is_emptied(span, removed)
        }
        return _with_children(item, tree, kept)

    return write_saved(rebuild(_root(program), program.in_tree, 0))


def add_to_dict(program: Program, keyword: str, leaves: Mapping[str, Leaf]) -> Blob:
    """The sample inputs with more entries in a keyword argument that is a dict, or is new."""
    if not program.samples.size:
        return program.samples
    entries = {name: encode_leaf(leaf) for name, leaf in leaves.items()}
    match _root(program):
        case (args, dict(kwargs)) if isinstance(kwargs.get(keyword, {}), dict):
            return write_saved((args, {**kwargs, keyword: {**kwargs.get(keyword, {}), **entries}}))
    raise CannotLower(
        "the sample inputs are not plain arguments and keywords, so none can be added to them",
        hint="export the model again, with plain tensors, tuples or dicts as its inputs",
    )


def _root(program: Program) -> Any:
    return read_saved(program.samples, f"{program.label}: the sample inputs").root


def _fields(item: Any) -> Any:
    if isinstance(item, Call):
        return item.items or (item.args if item.new and item.args else item.state)
    return item


def _children(item: Any, tree: Tree) -> list[Any] | None:
    fields = _fields(item)
    if isinstance(fields, tuple | list) and len(fields) == len(tree.children):
        return list(fields)
    if isinstance(fields, dict) and all(key in fields for key in tree.keys):
        return [fields[key] for key in tree.keys]
    return None


def _with_children(item: Any, tree: Tree, kept: dict[Any, Any]) -> Any:
    if not isinstance(item, Call):
        return kept if isinstance(item, dict) else type(item)(kept.values())
    if tree.type in (*SEQUENCES, *MAPPINGS):
        return replace(item, items=kept)
    if _fields(item) is item.args:
        return replace(item, args=tuple(kept.values()))
    state = item.state | kept if isinstance(item.state, dict) else item.state
    return replace(item, items=item.items and item.items | kept, state=state)


def _collect(item: Any, tree: Tree, start: int, found: dict[int, Any]) -> None:
    if tree.type is None:
        found[start] = item
    elif children := _children(item, tree):
        for child, (_, subtree, span) in zip(children, tree.spans(start), strict=True):
            _collect(child, subtree, span.start, found)


def decode_leaf(item: Any) -> Any:
    """A tensor's `Data`, a plain value, or NotImplemented for anything else."""
    if isinstance(item, int | float | str | None):
        return item
    match item:
        case Call(
            function=Global("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state"),
            args=(Call(args=(Storage(), *_)) as tensor, *_),
        ):
            return decode_leaf(tensor)
        case Call(  # a tensor with attributes, such as the marks of its dynamic dimensions
            function=Global("torch._tensor", "_rebuild_from_type_v2"),
            args=(function, Global("torch", "Tensor"), (Storage(), *_) as args, _),
        ):
            return decode_leaf(Call(function, tuple(args)))
        case Call(
            function=Global("torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor_v3"),
            args=(Storage() as storage, int(offset), tuple(shape), tuple(strides), _, _, *rest),
        ):
            named = [DType.__members__.get(entry.name) for entry in rest if isinstance(entry, Global)]
            dtype = named[0] if named else _DTYPES.get(storage.kind.name)
            numbers = (offset, *shape, *strides)
            if dtype is None or len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
                return NotImplemented
            kind, _, ordinal = storage.device.partition(":")
            device = Device(kind, int(ordinal) if ordinal.isdecimal() else None)
            tensor_type = TensorType(dtype, shape, strides, offset, device)
            if tensor_type.extent > storage.blob.size:
                raise BadInput("a sample input is shorter than its shape")
            flags = next((entry for entry in rest if isinstance(entry, dict)), {})
            return _apply_lazy_flags(Data(tensor_type, storage.blob), bool(flags.get("conj")), bool(flags.get("neg")))
    return NotImplemented


def _apply_lazy_flags(data: Data, conj: bool, neg: bool) -> Data:
    """Apply the lazy conjugation and negation that PyTorch saves as flags."""
    if not (conj or neg):
        return data
    memory, size = data.blob.read(), data.type.dtype.itemsize
    signs = {size - 1: conj != neg, size // 2 - 1: neg} if data.type.dtype in REAL_OF else {size - 1: neg}
    for at in (at for at, flips in signs.items() if flips):
        memory[at::size] = memory[at::size].translate(_FLIP_SIGN)
    return Data(data.type, MemoryBlob(memory))


def encode_leaf(leaf: Leaf | Call) -> Any:
    if not isinstance(leaf, Data):
        return leaf
    tensor_type, blob = leaf
    hooks = Call(Global("collections", "OrderedDict"), ())
    rest = (tensor_type.offset, tensor_type.shape, tensor_type.strides, False, hooks)
    if tensor_type.dtype in _STORAGES:
        # PyTorch refuses one storage under two dtypes, and the writer shares storages by their blob.
        own = MemoryBlob(blob.read())
        typed = Global("torch", f"{_STORAGES[tensor_type.dtype]}Storage")
        storage = Storage(typed, str(tensor_type.device), blob.size // tensor_type.dtype.itemsize, own)
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *rest))
    storage = Storage(Global("torch.storage", "UntypedStorage"), str(tensor_type.device), blob.size, blob)
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *rest, Global("torch", tensor_type.dtype.name)))
