"""Turn inputs into constants, and make static the dynamic sizes that this fixes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from lowering.analysis.memory import Memory
from lowering.bridge import tensor_files, tensors
from lowering.bridge.resizing import resize
from lowering.errors import CannotLower, Problem
from lowering.ir import acceptance, naming, samples, signature
from lowering.ir.expressions import Sym
from lowering.ir.graph import Graph, Value
from lowering.ir.program import Data, Program
from lowering.ir.samples import Leaf
from lowering.ir.types import Device, ObjectType, ScalarType, expressions_in
from lowering.rewrite.folding.symbols import Symbols

_NUMBERS = {"int": int, "float": float, "bool": bool}


def bind(program: Program, leaves: Mapping[Value, Leaf], sizes: Mapping[str, int] | None = None) -> set[Value]:
    """Remove user inputs, and return the constants that stand for them. `sizes` fixes further symbols."""
    if not leaves and not sizes:
        return set()
    sizes = {**sizes_of(leaves), **(sizes or {})}
    if problems := [Problem(why) for value, leaf in leaves.items() if (why := misfit(value, leaf, sizes))]:
        raise CannotLower("the program cannot take the values to bind", problems=problems)
    _check_ranges(program, sizes)
    _check_unwritten(program, leaves)
    if sizes:
        _specialise(program, leaves, sizes)
    exposed = Memory.of(program)
    constants = set()
    for value, leaf in leaves.items():
        if not value.is_used:
            continue
        if isinstance(leaf, Data):
            # The users of an input were exported for its order of axes in memory.
            data = tensors.to_data_like(tensors.to_tensor(leaf), value.tensor)
            constant = program.add_weight(f"bound_{value.name}", data)
            constants.add(constant)
            # A custom op might write to it, and the constant must be the same for the next call.
            value.replace_uses(_copy(program.graph, constant) if exposed.is_written(value) else constant)
        else:
            _bind_number(program.graph, value, leaf)
    signature.remove_inputs(program, leaves)
    return constants


def read_leaves(program: Program, path: Path) -> tuple[dict[Value, Leaf], list[str]]:
    """The tensors of a safetensors file, by the inputs that they name, and the names that no input has."""
    names, leaves, others = naming.input_by_name(program), dict[Value, Leaf](), []
    for name, tensor in sorted(tensor_files.read(path).items()):
        if name not in names:
            others.append(name)
            continue
        value = names[name]
        is_number = not value.is_tensor and tensor.numel() == 1
        leaves[value] = tensor.item() if is_number else tensors.to_data(tensor, _device_of(value))
    return leaves, others


def _device_of(value: Value) -> Device:
    return value.tensor.device if value.is_tensor else Device()


def sizes_of(leaves: Mapping[Value, Leaf]) -> dict[str, int]:
    return acceptance.sizes_of(samples.types_of(leaves))


def misfit(value: Value, leaf: Leaf, sizes: Mapping[str, int]) -> str:
    """Why an input cannot be bound to this value; empty if it can. A number is inlined, so its kind counts too."""
    wanted, actual = value.type, leaf.type if isinstance(leaf, Data) else leaf
    is_wrong_number = isinstance(wanted, ScalarType) and type(leaf) is not _NUMBERS[wanted.kind]
    fits = not is_wrong_number and not isinstance(wanted, ObjectType) and acceptance.fits(value, actual, sizes)
    return "" if fits else f"the input {value.name} is {wanted}, not {actual}"


def _check_ranges(program: Program, sizes: Mapping[str, int]) -> None:
    for key, size in acceptance.out_of_range(program, sizes):
        low, high = program.ranges[key]
        bounds = f"{low} to {'any' if high is None else high}"
        raise CannotLower(f"the dynamic size {key} would be {size}, outside its range of {bounds}")


def _check_unwritten(program: Program, leaves: Mapping[Value, Leaf]) -> None:
    memory = Memory.declared(program)
    written = memory.written_inputs()
    for value in filter(written.__contains__, leaves):
        raise CannotLower(
            f"cannot bind {value.name}: the program writes to it, and the caller would no longer see that",
            problems=[Problem("it is written here", node.site) for node in memory.writers(value)[:1]],
        )


def _specialise(program: Program, leaves: Mapping[Value, Leaf], sizes: Mapping[str, int]) -> None:
    """The inputs that stay may share the symbols. Their guards must hold, and their samples follow."""
    touched = [
        value
        for value in program.user_inputs
        if value not in leaves and any(size.symbols & sizes.keys() for size in expressions_in(value.type))
    ]
    Symbols(program, sizes).apply()
    static = {value: value.type for value in touched if value.is_tensor and value.tensor.is_static}
    if failed := signature.failed_guards(program, {**static, **samples.types_of(leaves)}):
        raise CannotLower(f"the bound sizes break the program's guard {failed[0]}")
    stored = samples.read(program)
    changed = {value: _resized(stored[value], value) for value in touched if value in stored}
    signature.set_samples(program, {value: leaf for value, leaf in changed.items() if leaf is not stored[value]})


def _resized(sample: Leaf, value: Value) -> Leaf:
    """A sample at its input's new size."""
    value_type = value.type
    if isinstance(value_type, ScalarType):
        return sample if isinstance(value_type.value, Sym) else value_type.value
    if not isinstance(sample, Data) or sample.type.shape == value.tensor.sizes:
        return sample
    return tensors.to_data(resize(tensors.to_tensor(sample), value.tensor.sizes), sample.type.device)


def _copy(graph: Graph, constant: Value) -> Value:
    return graph.add("aten.clone.default", {"self": constant}, constant.type, before=graph.first).result


def _bind_number(graph: Graph, value: Value, number: Leaf) -> None:
    """A higher-order op takes a number only as a value, so one is computed for it; folding inlines the rest."""
    owners = [node for node in value.uses if node.op.startswith("higher_order.")]
    value.replace_uses(number, keep=owners)
    if owners and isinstance(value.type, ScalarType) and isinstance(number, int | float):
        op = "_operator.or_" if isinstance(number, bool) else "_operator.add"
        scalar_type = ScalarType(value.type.kind, number)
        value.replace_uses(graph.add(op, {"a": number, "b": type(number)()}, scalar_type, before=graph.first).result)
