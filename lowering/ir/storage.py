"""A `.pt2` archive to a `Program` and back. Weights stay on disk, and are copied from zip to zip."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any, BinaryIO

from lowering.archive import lookalikes
from lowering.archive.blobs import Blob, MemoryBlob
from lowering.archive.reader import Member, below_root, read_members
from lowering.archive.source import Source
from lowering.archive.staging import staged_file
from lowering.archive.writer import write_zip
from lowering.errors import BadInput
from lowering.ir import dataless
from lowering.ir.bound import bound_member
from lowering.ir.codec import text
from lowering.ir.codec.programs import decode_program, encode_program
from lowering.ir.codec.types import TensorCodec
from lowering.ir.program import Program, Weight
from lowering.ir.validation import Invalid, check_signature

# By `Weight.is_constant`: the folder, and the prefix that stock PyTorch expects of a tensor's file.
_STORES = {False: ("weights", "weight_"), True: ("constants", "tensor_")}
_MARKS = {
    "archive_format": (b"pt2", "not a .pt2 file: its member archive_format names another format"),
    "archive_version": (b"0", "the archive's layout is a newer version than 0: upgrade lower-model"),
    "byteorder": (b"little", "its weights are not little-endian"),
}


def plain_members() -> dict[str, Blob]:
    """The other members of an archive that holds nothing but its model."""
    return {**{name: MemoryBlob(mark) for name, (mark, _) in _MARKS.items()}, ".data/version": MemoryBlob(b"6\n")}


def load(path: str | os.PathLike[str]) -> Program:
    return read(Source.open(path))


def read(source: Source) -> Program:
    members, names = _open(source)
    taken: set[str] = set()
    with text.without_collection():
        first, *others = [_read_model(source.label, name, members, taken) for name in names]
    first.others, first.origin = others, members
    for name, member in members.items():
        if name not in taken:
            member.check_inflation()
            first.members[name] = member
    first.members.setdefault(".data/version", MemoryBlob(b"6\n"))  # `zip -r out.pt2 *` leaves it out
    for other in others:
        if (bound := bound_member(other)) in first.members:
            other.members[bound] = first.members.pop(bound)
    return first


def _open(source: Source) -> tuple[dict[str, Member], list[str]]:
    """The archive's members by their names below the root, and the names of its models."""

    def refusal(cause: str) -> BadInput:
        return BadInput(f"{source.label}: {cause}")

    everything = read_members(source)
    members = below_root(everything, "archive_format", source.label)
    names = [name[7:-5] for name in members if name.startswith("models/") and name.endswith(".json")]
    version = everything.get("version")
    if lookalikes.FLAT_PROGRAM in everything and version and version.size < 8 and version.read().startswith(b"5."):
        raise refusal(lookalikes.EXIR_LAYOUT)
    # Stock PyTorch opens the members of an older layout even where they lie beside today's.
    if not names or lookalikes.FLAT_PROGRAM in everything:
        raise refusal(lookalikes.of_members(everything))
    if any(f"data/{folder}/{name}.pt" in members for name in names for folder, _ in _STORES.values()):
        raise refusal(lookalikes.PICKLED_LAYOUT)
    if "archive_version" not in members:
        raise refusal("member archive_version is missing")
    for name, (expected, cause) in _MARKS.items():
        if name in members and (members[name].size != len(expected) or members[name].read() != expected):
            raise refusal(cause)
    return members, sorted(names, key=lambda name: name != "model")


def _config_name(folder: str, model: str) -> str:
    return f"data/{folder}/{model}_{folder}_config.json"


def _read_model(label: str, name: str, members: Mapping[str, Member], taken: set[str]) -> Program:
    def take(member: str, needed: int = 0) -> Blob:
        if member not in members:
            raise BadInput(f"{label}: member {member} is missing")
        if member not in taken:
            members[member].check_inflation(needed)
        taken.add(member)
        return members[member]

    tensors = TensorCodec()
    with text.reading(f"{label}: models/{name}.json"):
        parts = text.loads(take(f"models/{name}.json"), text.split_object)
        try:
            program = decode_program(parts, tensors)
        except BadInput as error:
            error.message = f"{label}: {error.message}"
            raise
    program.name, program.label = name, label
    if (samples := f"data/sample_inputs/{name}.pt") in members:
        program.samples = take(samples, sum(value.tensor.extent for value in program.user_inputs if value.is_tensor))
    for is_constant, (folder, _) in _STORES.items():
        with text.reading(f"{label}: {_config_name(folder, name)}"):
            program.store_fields[folder] = text.loads(take(_config_name(folder, name)))
            config = program.store_fields[folder].pop("config")
            tensor_types = {
                key: tensors.decode(text.dumps(meta)) for key, entry in config.items() if (meta := entry["tensor_meta"])
            }
            needed: Counter[str] = Counter()
            for target, tensor_type in tensor_types.items():
                needed[config[target]["path_name"]] += tensor_type.extent
            for target, raw in config.items():
                if text.quotable(target) in program.weights:
                    raise ValueError(f"{target} is both a weight and a constant")
                weight = program.weights[target] = Weight(
                    tensor_types.get(target),
                    take(f"data/{folder}/{raw['path_name']}", needed[raw["path_name"]]),
                    text.checked(raw["is_param"], bool),
                    is_constant,
                    text.checked(raw["use_pickle"], bool),
                    text.checked(raw["path_name"], str),
                    text.without(raw, "path_name", "is_param", "use_pickle", "tensor_meta"),
                )
                _check_length(label, target, weight)
    try:
        check_signature(program)
    except Invalid as error:
        raise BadInput(f"{label}: {error}") from error
    dataless.separate(program)
    return program


def _check_length(label: str, target: str, weight: Weight) -> None:
    tensor_type = weight.type
    if weight.is_pickled:
        return
    layout = (*tensor_type.shape, *tensor_type.strides, tensor_type.offset) if tensor_type else ()
    if tensor_type is None or not all(type(number) is int for number in layout):
        hint = "PyTorch cannot load such a file either; if a strict export left a traced value behind, try strict=False"
        raise BadInput(f"{label}: the weight {target} has no static shape", hint=hint)
    if 0 < weight.blob.size < tensor_type.extent:
        raise BadInput(
            f"{label}: the weight {target} has {weight.blob.size} bytes, but {tensor_type} needs {tensor_type.extent}"
        )


def save(program: Program, path: str | os.PathLike[str]) -> None:
    with staged_file(path) as draft, draft.open("wb") as file:
        write(program, file)


def write(program: Program, file: BinaryIO) -> None:
    write_zip(file, members_of(program))


def members_of(program: Program) -> dict[str, Blob]:
    """Every file of the archive, by its name below the root."""
    try:
        with text.without_collection():
            return _encode(program)
    except RecursionError as error:  # in a field that was passed through unread
        raise BadInput(f"{program.label} is nested too deeply") from error


def _encode(program: Program) -> dict[str, Blob]:
    models = program.models
    rest = {name: blob for model in models for name, blob in model.members.items()}
    files = _FileNames(models, rest)
    members: dict[str, Blob] = {}
    for model in models:
        tensors = TensorCodec()
        for is_constant, (folder, _) in _STORES.items():
            config: dict[str, Any] = {}
            for target, weight in model.weights.items():
                if weight.is_constant == is_constant:
                    file_name = files.of(weight)
                    members[f"data/{folder}/{file_name}"] = weight.blob
                    config[target] = {
                        "path_name": file_name,
                        "is_param": weight.is_parameter,
                        "use_pickle": weight.is_pickled,
                        "tensor_meta": weight.type and tensors.encode(weight.type),
                        **weight.unknown,
                    }
            fields = {"config": config, **model.store_fields.get(folder, {})}
            members[_config_name(folder, model.name)] = MemoryBlob(text.dumps(fields))
        members[f"models/{model.name}.json"] = MemoryBlob(text.dumps(encode_program(model, tensors)))
        members[f"data/sample_inputs/{model.name}.pt"] = model.samples
    return members | rest


class _FileNames:
    """Weights keep their files' names. Stock PyTorch reads a file as one dtype, so each dtype gets its own.

    For an empty file it makes zeros in the shape of the first weight, which the others may not fit into. That does no
    harm on the meta device, but each fake weight gets a file of its own, unless the archive is only being copied.
    """

    def __init__(self, models: list[Program], others: Mapping[str, Blob]) -> None:
        self._names: dict[tuple[Any, ...], str] = {}
        self._given: set[str] = set()
        self._reserved = {weight.file_name for model in models for weight in model.weights.values()}
        self._reserved |= {name.rpartition("/")[2] for name in others}
        self._numbers = count()
        self._is_copy = models[0].origin is not None

    def of(self, weight: Weight) -> str:
        is_marked = weight.file_name.endswith(dataless.FAKE_SUFFIX)
        suffix = dataless.FAKE_SUFFIX if dataless.is_fake(weight) and (is_marked or not self._is_copy) else ""
        storage = weight.blob if weight.has_memory or suffix else weight.file_name or weight.blob
        key = (weight.is_constant, storage, weight.type and weight.type.dtype)
        if key not in self._names:
            name = weight.file_name
            if not name or name in self._given or is_marked != bool(suffix):
                fresh = (f"{_STORES[weight.is_constant][1]}{number}{suffix}" for number in self._numbers)
                name = next(name for name in fresh if name not in self._reserved)
            self._names[key] = name
            self._given.add(name)
        return self._names[key]
