"""The top level of `model.json`: signature, call specs, ranges and guards."""

from __future__ import annotations

import json
import keyword
from collections.abc import Mapping
from typing import Any

import msgspec

from lowering.errors import BadInput
from lowering.ir import guards
from lowering.ir.codec import arguments, custom
from lowering.ir.codec.graphs import GraphDecoder, encode_graph
from lowering.ir.codec.text import checked, identifier, parsed, quotable, split_object, variant, without
from lowering.ir.codec.types import TensorCodec
from lowering.ir.expressions import parse
from lowering.ir.graph import Arg, Value, map_values
from lowering.ir.program import USER_OUTPUT, InputKind, InputSpec, ModuleCall, OutputSpec, Program
from lowering.ir.trees import MAPPINGS, Tree

SCHEMA_MAJOR = 8
_TARGET_FIELD = {
    "parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name",
    "custom_obj": "custom_obj_name", "buffer_mutation": "buffer_name", "parameter_mutation": "parameter_name",
    "gradient_to_parameter": "parameter_name", "gradient_to_user_input": "user_input_name",
    "user_input_mutation": "user_input_name",
}  # fmt: skip
_ROLES = ("loss_output", "gradient_to_parameter", "gradient_to_user_input")


def decode_program(parts: Mapping[str, msgspec.Raw], tensors: TensorCodec) -> Program:
    raw = parsed(parts, "graph_module")
    version = raw["schema_version"]
    if (major := checked(version["major"], int)) != SCHEMA_MAJOR:
        age, cure = ("a newer", "upgrade lower-model") if major > SCHEMA_MAJOR else ("an older", "export it again")
        raise BadInput(f"schema {major}.{version['minor']} is {age} major version than {SCHEMA_MAJOR}: {cure}")
    module_parts = split_object(parts["graph_module"])
    module = parsed(module_parts, "graph")
    inputs = [variant(spec) for spec in checked(module["signature"]["input_specs"], list)]
    outputs = [variant(spec) for spec in checked(module["signature"]["output_specs"], list)]
    decoder = GraphDecoder(tensors)
    graph = decoder.decode(module_parts["graph"], [spec.get("name", "") for _, spec in inputs])
    if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise ValueError("the signature does not match the graph's inputs and outputs")
    graph.sink.metadata = {key: checked(text, str) for key, text in module.get("metadata", {}).items()}
    if "custom" in graph.sink.metadata:
        custom.decode(graph.sink, decoder.values)

    _check_kept_fields(raw, module)
    root, *submodules = checked(module["module_call_graph"], list)
    call = root["signature"]
    names = call.get("forward_arg_names")
    program = Program(
        graph=graph,
        inputs={value: _decode_input(*spec) for value, spec in zip(graph.inputs, inputs, strict=True)},
        outputs=[_decode_output(*spec) for spec in outputs],
        in_tree=Tree.loads(call["in_spec"]),
        out_tree=Tree.loads(call["out_spec"]),
        argument_names=None if names is None else [_argument_name(name) for name in checked(names, list)],
        ranges={key: _decode_range(key, bounds) for key, bounds in raw["range_constraints"].items()},
        guards=[checked(guard, str) for guard in checked(raw.get("guards_code", []), list)],
        calls=[_decode_call(entry, decoder) for entry in submodules],
        fields={"graph_module": module} | raw,
    )
    _return_gradients(program)
    for keywords in program.in_tree.children[1:]:
        for key in keywords.keys:
            _argument_name(key)
    for guard in program.guards:
        guards.parse(guard)
    if _encode_signature(program) != without(module["signature"], *_rest_of_signature(module)):
        raise ValueError("the signature does not name the graph's inputs and outputs")
    return program


def _check_kept_fields(raw: Any, module: Any) -> None:
    """Those that stay JSON in `Program.fields`, and that are looked into later."""
    records = checked(module.get("treespec_namedtuple_fields", {}), dict).values()
    for names in (raw.get("verifiers", []), *(checked(record, dict).get("field_names", []) for record in records)):
        for name in checked(names, list):
            checked(name, str)


def _rest_of_signature(module: Any) -> dict[str, Any]:
    return without(module["signature"], "input_specs", "output_specs")


def _argument_name(raw: Any) -> str:
    if keyword.iskeyword(identifier(raw)):
        raise ValueError(f"an argument is named {raw}")
    return str(raw)


def _target(kind: str, spec: Any) -> str:
    return quotable(spec[_TARGET_FIELD[kind]]) if kind in _TARGET_FIELD else ""


def _rest(kind: str, spec: Any) -> dict[str, Any]:
    return without(spec, "arg", "name", "value", "persistent", _TARGET_FIELD.get(kind, ""))


def _decode_input(kind: str, spec: Any) -> InputSpec:
    return InputSpec(InputKind(kind), _target(kind, spec), spec.get("persistent", True), _rest(kind, spec))


def _decode_output(kind: str, spec: Any) -> OutputSpec:
    output = OutputSpec(kind, _target(kind, spec), _rest(kind, spec))
    return output._replace(kind=USER_OUTPUT, role=kind) if kind in _ROLES else output


def _return_gradients(program: Program) -> None:
    """The call spec of a joint graph leaves its gradients out. Here it returns `(results, gradients by name)`.

    So whatever compares, cuts or runs a program takes them for the outputs that they are.
    """
    returned = [spec for spec in program.outputs if spec.kind == USER_OUTPUT]
    rest = returned[program.out_tree.size :]
    if rest and all(spec.is_gradient for spec in rest):
        gradients = Tree(MAPPINGS[0], json.dumps([spec.label for spec in rest]), (Tree(),) * len(rest))
        program.out_tree = Tree.of_sequence([program.out_tree, gradients])


def _decode_range(key: str, raw: Any) -> tuple[int | None, int | None]:
    parse(key)
    low, high = (None if bound is None else checked(bound, int) for bound in (raw["min_val"], raw["max_val"]))
    return low, high


def _decode_call(raw: Any, decoder: GraphDecoder) -> ModuleCall:
    checked(raw["fqn"], str)
    for side in ("in_spec", "out_spec") if raw.get("signature") else ():
        Tree.loads(raw["signature"][side])
    signature = raw.get("signature") or {"inputs": [], "outputs": []}
    inputs, outputs = (
        tuple(arguments.decode(*variant(entry), decoder.use) for entry in signature[side])
        for side in ("inputs", "outputs")
    )
    return ModuleCall(raw, inputs, outputs)


def _encode_spec(kind: str, spec: InputSpec | OutputSpec, arg: Arg, tag: str | None = None) -> dict[str, Any]:
    content = arguments.encode(arg, tag)
    if kind == InputKind.LITERAL:
        fields = {"name": arg.name, "value": content}
    else:
        fields = {"arg": content if kind in ("user_input", "user_output") else next(iter(content.values()))}
    if kind in _TARGET_FIELD:
        fields[_TARGET_FIELD[kind]] = spec.target
    if isinstance(spec, InputSpec) and kind == InputKind.BUFFER:
        fields["persistent"] = spec.persistent
    return {str(kind): fields | dict(spec.unknown)}


def _encode_signature(program: Program) -> dict[str, Any]:
    inputs = ((program.inputs[value], value) for value in program.graph.inputs)
    outputs = zip(program.outputs, program.graph.sink.arguments, strict=True)
    return {
        "input_specs": [_encode_spec(spec.kind, spec, value) for spec, value in inputs],
        "output_specs": [_encode_spec(spec.role or spec.kind, spec, out.value, out.tag) for spec, out in outputs],
    }


def _encode_call(call: ModuleCall) -> dict[str, Any]:
    if not call.fields.get("signature"):
        return dict(call.fields)
    lost: list[Value] = []

    def follow(value: Value) -> Value:
        if not (latest := value.latest).is_defined:
            lost.append(value)
        return latest

    sides = {"inputs": map_values(call.inputs, follow), "outputs": map_values(call.outputs, follow)}
    encoded = {side: [arguments.encode(arg) for arg in args] for side, args in sides.items()}
    return {**call.fields, "signature": None if lost else call.fields["signature"] | encoded}


def encode_program(program: Program, tensors: TensorCodec) -> dict[str, Any]:
    module = program.fields["graph_module"]
    root = module["module_call_graph"][0]
    call = root["signature"] | {"in_spec": program.in_tree.dumps()}
    if not any(spec.is_gradient for spec in program.outputs):  # else it stays as it was read, without them
        call["out_spec"] = program.out_tree.dumps()
    if program.argument_names is not None or "forward_arg_names" in call:
        call["forward_arg_names"] = program.argument_names
    module = {
        "graph": encode_graph(program.graph, tensors),
        **module,
        "signature": _encode_signature(program) | _rest_of_signature(module),
        "module_call_graph": [root | {"signature": call}, *map(_encode_call, program.calls)],
        "metadata": custom.encode(program.graph.sink),
    }
    as_read = program.fields.get("range_constraints", {})
    ranges = {key: as_read.get(key, {}) | {"min_val": lo, "max_val": hi} for key, (lo, hi) in program.ranges.items()}
    raw = {**program.fields, "graph_module": module, "range_constraints": ranges}
    if program.guards or "guards_code" in raw:
        raw["guards_code"] = program.guards
    return raw
