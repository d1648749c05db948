"""A whole exported program: its graph, and all that must change together with the graph."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from lowering.archive.blobs import Blob, MemoryBlob
from lowering.errors import CannotLower
from lowering.ir.graph import Arg, Graph, Value, map_values, values_in
from lowering.ir.trees import Tree
from lowering.ir.types import TensorType


class InputKind(StrEnum):
    USER = "user_input"
    LITERAL = "constant_input"  # an argument that export fixed; the caller still passes it
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "tensor_constant"
    OBJECT = "custom_obj"
    TOKEN = "token"


USER_OUTPUT = "user_output"
_FROM_CALLER = (InputKind.USER, InputKind.LITERAL)


class InputSpec(NamedTuple):
    kind: InputKind
    target: str = ""  # the key in `Program.weights`
    persistent: bool = True
    unknown: Mapping[str, Any] = {}


class OutputSpec(NamedTuple):
    kind: str = USER_OUTPUT  # or "buffer_mutation", "user_input_mutation", ...
    target: str = ""  # the weight or input that it is written to, or whose gradient it is
    unknown: Mapping[str, Any] = {}
    role: str = ""  # of a user output of a joint graph: "loss_output", "gradient_to_parameter", ...

    @property
    def is_gradient(self) -> bool:
        return self.role.startswith("gradient")

    @property
    def label(self) -> str:
        """What a gradient is called. No weight's name begins as an input's does here."""
        return f"gradient of {'input ' if 'user_input' in self.role else ''}{self.target}"


class Data(NamedTuple):
    """A tensor's contents: a static type, whose strides and offset index into the blob."""

    type: TensorType
    blob: Blob

    @property
    def identity(self) -> Hashable:
        """Equal for tied weights: the same elements of the same blob."""
        return self.blob, self.type.dtype, self.type.shape, self.type.strides, self.type.offset

    def as_pairs(self) -> Data:
        return Data(self.type.as_pairs(), self.blob)


@dataclass(frozen=True)
class Weight:
    """A stored parameter, buffer, constant or object.

    Weights are one storage if and only if they share a blob. That holds for those without data too, whose blobs are
    empty: so count with `nbytes` and `stored_bytes`, never with the size of a blob.
    """

    type: TensorType | None  # None for an object
    blob: Blob
    is_parameter: bool = False
    is_constant: bool = False  # stored among the constants, and so absent from `state_dict`
    is_pickled: bool = False  # a tensor subclass or an object: passed through, never opened
    file_name: str = ""  # in the archive that it came from
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @property
    def data(self) -> Data | None:
        """None for a pickle, and for a weight that lacks data."""
        is_stored = self.type is not None and not self.is_pickled and self.blob.size >= self.type.extent
        return Data(self.type, self.blob) if self.type and is_stored else None

    @property
    def has_memory(self) -> bool:
        """Whether there are bytes that a write could change."""
        return self.blob.size > 0

    @property
    def lacks_data(self) -> bool:
        """Whether it was exported on the meta device, or as a fake tensor."""
        return not self.blob.size and self.type is not None and not self.is_pickled and self.type.numel > 0

    @property
    def absence(self) -> str:
        """Why a weight lacks data, in words."""
        is_meta = self.type is not None and self.type.device.kind == "meta"
        return f"it was exported {'on the meta device' if is_meta else 'as a fake tensor'}"

    @property
    def nbytes(self) -> int:
        """The size of its storage. Without data, that is what its elements will span once they are loaded."""
        return replace(self.type, offset=0).extent if self.type and self.lacks_data else self.blob.size


def stored_bytes(weights: Iterable[Weight]) -> int:
    """The memory that these weights take, with or without data. Each storage counts once."""
    return sum({weight.blob: weight.nbytes for weight in weights}.values())


class ModuleCall(NamedTuple):
    """A submodule, with the values at its edge if export preserved its call signature."""

    fields: Mapping[str, Any]
    inputs: tuple[Arg, ...] = ()
    outputs: tuple[Arg, ...] = ()


@dataclass(eq=False, repr=False)
class Program:
    """What `lowering.load` returns. Its attributes are private; `ir.signature` edits the caller's side."""

    graph: Graph
    inputs: dict[Value, InputSpec]  # for each of `graph.inputs`, which gives the order
    outputs: list[OutputSpec]  # for each of `graph.outputs`
    in_tree: Tree
    out_tree: Tree
    argument_names: list[str] | None
    ranges: dict[str, tuple[int | None, int | None]]  # of symbols and expressions, inclusive
    guards: list[str]
    calls: list[ModuleCall]
    fields: Mapping[str, Any]  # the rest of model.json
    weights: dict[str, Weight] = field(default_factory=dict)
    samples: Blob = MemoryBlob(b"")  # the sample inputs as `torch.save` wrote them; empty if there are none
    members: dict[str, Blob] = field(default_factory=dict)  # the archive's other files
    store_fields: dict[str, Any] = field(default_factory=dict)  # the rest of the weights' and constants' configs
    name: str = "model"
    others: list[Program] = field(default_factory=list)  # further models of the same archive
    label: str = "the program"  # what messages call it
    origin: Mapping[str, Blob] | None = None  # the members that it was read from, until a pass has run

    def __repr__(self) -> str:
        return f"<Program {self.label}: {len(self.graph)} nodes, {len(self.weights)} weights>"

    @property
    def annotations(self) -> Mapping[str, Any]:
        return self.graph.sink.annotations

    def annotate(self, key: str, data: Any) -> None:
        self.graph.sink.annotate(key, data)

    @property
    def models(self) -> list[Program]:
        """This one, and the others of its archive."""
        return [self, *self.others]

    @property
    def is_functional(self) -> bool:
        """Whether the program's dialect forbids in-place ops."""
        return "TRAINING" not in self.fields.get("verifiers", ["TRAINING"])

    @property
    def user_inputs(self) -> list[Value]:
        """One for each leaf of `in_tree`, literals included."""
        return [value for value in self.graph.inputs if self.inputs[value].kind in _FROM_CALLER]

    @property
    def user_outputs(self) -> list[Arg]:
        """One for each leaf of `out_tree`. The loss and the gradients of a joint graph are among them."""
        return [arg for arg, spec in zip(self.graph.outputs, self.outputs, strict=True) if spec.kind == USER_OUTPUT]

    @property
    def weight_inputs(self) -> list[Value]:
        return [value for value in self.graph.inputs if self.inputs[value].target]

    @property
    def preserved(self) -> set[Value]:
        """The values at the edges of the modules whose call signatures export preserved."""
        return {value.latest for value in values_in([(call.inputs, call.outputs) for call in self.calls])}

    @property
    def named_tuples(self) -> dict[str, list[str]]:
        """The fields of each named tuple in the call specs."""
        records = self.fields["graph_module"].get("treespec_namedtuple_fields", {})
        return {name: record.get("field_names", []) for name, record in records.items()}

    def weight_of(self, value: Value) -> Weight | None:
        spec = self.inputs.get(value)
        return self.weights[spec.target] if spec and spec.target else None

    def data_of(self, value: Value) -> Data:
        """The contents of a weight."""
        target = self.inputs[value].target
        weight = self.weights[target]
        if weight.type is None or weight.is_pickled:
            raise CannotLower(f"the weight {target} is a pickled object or tensor subclass, which is never opened")
        if weight.blob.size < weight.type.extent:
            raise CannotLower(f"the weight {target} has no data: {weight.absence}")
        return Data(weight.type, weight.blob)

    def add_weight(self, name: str, data: Data, kind: InputKind = InputKind.CONSTANT) -> Value:
        """Add a weight under a name like `name`. A dotted name must not lie below another weight's."""
        value = self.graph.new_value(f"{kind.name[0].lower()}_{name}", data.type)
        target, count = name, 0
        while target in self.weights:
            target = f"{name}_{(count := count + 1)}"
        self.weights[target] = Weight(data.type, data.blob, kind is InputKind.PARAMETER, kind is InputKind.CONSTANT)
        position = len(self.graph.inputs)
        while position and self.inputs[self.graph.inputs[position - 1]].kind in _FROM_CALLER:
            position -= 1
        self.graph.inputs.insert(position, value)
        self.inputs[value] = InputSpec(kind, target)
        return value

    def set_weight(self, value: Value, data: Data) -> None:
        """Give a weight other contents, and its value their type. The caller answers for the value's users."""
        target = self.inputs[value].target
        self.weights[target] = replace(self.weights[target], type=data.type, blob=data.blob)
        value.type = data.type

    def make_buffers(self, values: Iterable[Value]) -> None:
        """Of these inputs, each constant becomes a buffer, and stays out of `state_dict`."""
        for value in values:
            if (spec := self.inputs[value]).kind is InputKind.CONSTANT:
                self.inputs[value] = spec._replace(kind=InputKind.BUFFER, persistent=False)

    def persist_weights(self) -> None:
        """Constants and non-persistent buffers become buffers of `state_dict`."""
        for value, spec in self.inputs.items():
            if spec.kind is InputKind.CONSTANT or not spec.persistent:
                self.inputs[value] = spec._replace(kind=InputKind.BUFFER, persistent=True)
                self.weights[spec.target] = replace(self.weights[spec.target], is_constant=False, file_name="")

    def remove_weights(self, values: Iterable[Value]) -> None:
        doomed = set(values)
        targets = {self.inputs.pop(value).target for value in doomed}
        self.graph.inputs[:] = [value for value in self.graph.inputs if value not in doomed]
        for target in targets - {spec.target for spec in self.inputs.values()}:
            del self.weights[target]

    def become(self, other: Program) -> None:
        """Take all of another program but its name and its place in an archive."""
        vars(self).update(vars(other), name=self.name, label=self.label, others=self.others)

    def copy(self) -> Program:
        """A program that can be edited on its own. The blobs are shared."""
        mapping: dict[Value, Arg] = {}
        graph = self.graph.copy(mapping=mapping)

        def follow(args: tuple[Arg, ...]) -> Any:
            return map_values(args, lambda value: mapping.get(value.latest, value))

        return replace(
            self,
            graph=graph,
            inputs={mapping[value]: spec for value, spec in self.inputs.items()},
            outputs=list(self.outputs),
            ranges=dict(self.ranges),
            guards=list(self.guards),
            calls=[ModuleCall(call.fields, follow(call.inputs), follow(call.outputs)) for call in self.calls],
            weights=dict(self.weights),
            members=dict(self.members),
            others=[other.copy() for other in self.others],
        )
