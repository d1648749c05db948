"""Any set of a program's nodes as a program of its own, whose samples are the values that really flowed there."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from lowering.analysis import liveness
from lowering.archive.blobs import MemoryBlob
from lowering.bridge import tensors
from lowering.errors import CannotLower
from lowering.ir import samples, signature, storage
from lowering.ir.expressions import Expr, Sym, Symbol, depends_on_data, source
from lowering.ir.graph import Arg, Graph, Node, Value
from lowering.ir.ops import effects
from lowering.ir.program import USER_OUTPUT, InputKind, InputSpec, OutputSpec, Program
from lowering.ir.sizes import Sizes
from lowering.ir.trees import Tree
from lowering.ir.types import ScalarType, TensorType, Type, map_expressions, sizes_in
from lowering.rewrite.cutting import regions
from lowering.rewrite.cutting.holdings import Holdings
from lowering.rewrite.cutting.recording import Recording, StandIn
from lowering.rewrite.editor import Editor

_ASSUMPTIONS = (("integer", True),)


class Excerpt(NamedTuple):
    program: Program
    expected: list[Any] | None  # what flowed at its outputs; None if values had to be made up
    lost_guards: list[str]  # of the whole, on sizes that the excerpt has, and on others
    parted: list[str]  # its inputs that shared memory with another, and that it writes to


class Excerpts:
    """Cuts excerpts from `whole`, a copy of the program with its `no_grad` and `autocast` regions opened."""

    def __init__(self, program: Program, inputs: Sequence[Any], stand_in: StandIn | None = None) -> None:
        self.whole = replace(program, others=[]).copy()
        self._regions = regions.open_all(self.whole, least_weights=0)
        self._holdings, self._inputs, self._stand_in = Holdings(self.whole), inputs, stand_in
        self.memory = self._holdings.memory

    def cut(self, chosen: Collection[Node], results: Sequence[Value] = ()) -> Excerpt:
        """Without `results`, it returns each tensor that the rest of the program reads."""
        whole, members = self.whole, _with_numbers(chosen)
        nodes = [node for node in whole.graph if node in members]
        if any(node.op == "higher_order.with_effects" for node in nodes):
            raise CannotLower("the part has an op whose effects are ordered by tokens, and cannot be cut out")
        readers: dict[Value, Node] = {}  # the first, of each value that comes from outside
        names: dict[Value, Value] = {}  # what each operand from outside is
        for node in nodes:
            for value in (value for value in node.operands if value.producer not in members):
                readers.setdefault(names.setdefault(value, self._find_written_input(value)), node)
        written = [value for value in readers if not members.isdisjoint(self.memory.writers(value))]
        state = self._find_state_outputs(members, readers)
        results = results or self._find_results(nodes, members, [value for value in written if value.producer])
        if not results and not state and not written:
            raise CannotLower("the part gives no tensor")
        end = nodes[-1].next
        stale = [value for value in readers if self._is_stale_weight(value, readers[value])]
        passed = [value for value in readers if value.is_tensor and not whole.weight_of(value)]
        moments = [*((value, readers[value]) for value in (*passed, *stale)), *((value, end) for value in results)]
        recording = Recording(whole, self._inputs, moments, self._stand_in)
        contents = {value: recording.contents[value, readers[value]] for value in (*passed, *stale)}
        builder = _Builder(whole, self._holdings, recording.sizes)
        builder.add_inputs([*readers, *(value for value, _ in state if value not in readers)], contents, written)
        builder.mapping |= {value: builder.mapping[name] for value, name in names.items()}
        copies = {builder.graph.copy_node(node, builder.mapping): node for node in nodes}
        program = builder.finish([pair for _, pair in state], results)
        regions.close_all(
            program.graph, {new: self._regions[old] for new, old in copies.items() if old in self._regions}
        )
        expected = [recording.contents[value, end] for value in results] if recording.is_true else None
        groups = [self.memory.group(value) for value in written]
        parted = [value.name for value in written if value.producer and groups.count(self.memory.group(value)) > 1]
        return Excerpt(program, expected, builder.lost_guards, parted)

    def _find_written_input(self, value: Value) -> Value:
        """After `cache.copy_(x)`, export calls the buffer by the name of that result."""
        found = value
        while (node := found.producer) and effects.is_in_place(node) and node.operands[0].type == found.type:
            found = node.operands[0]
        return value if found.producer else found

    def _is_stale_weight(self, value: Value, reader: Node) -> bool:
        return value.is_tensor and bool(self.whole.weight_of(value)) and self.memory.version(value, reader) > 0

    def _find_state_outputs(
        self, members: set[Node], readers: Mapping[Value, Node]
    ) -> list[tuple[Value, tuple[Value, OutputSpec]]]:
        """Of a functional program: each buffer or input whose new contents the part computes, with that output."""
        whole, found = self.whole, []
        by_name = {spec.target or value.name: value for value, spec in whole.inputs.items()}
        for output, spec in zip(whole.graph.outputs, whole.outputs, strict=True):
            if spec.kind.endswith("_mutation") and output.producer in members:
                if whole.weight_of(holder := by_name[spec.target]) or holder in readers:
                    found.append((holder, (output, spec)))
        return found

    def _find_results(self, nodes: Sequence[Node], members: set[Node], written: Sequence[Value]) -> list[Value]:
        sink, returned = self.whole.graph.sink, set(self.whole.user_outputs)

        def is_read_outside(value: Value) -> bool:
            return value in returned or any(user not in members and user is not sink for user in value.uses)

        made = [value for node in nodes for value in node.results if value.is_tensor]
        found = list(filter(is_read_outside, made))
        shown = {(self.memory.group(value), value.tensor.shape) for value in found}
        found += (value for value in written if (self.memory.group(value), value.tensor.shape) not in shown)
        return found or made[-1:]


def _with_numbers(nodes: Collection[Node]) -> set[Node]:
    """A program can take integers, but no float or bool. So the part computes such a number again."""
    members, pending = set(nodes), list(nodes)
    for node in pending:
        for value in node.operands:
            is_number = isinstance(value.type, ScalarType) and value.type.kind != "int"
            if is_number and value.producer and value.producer not in members:
                members.add(value.producer)
                pending.append(value.producer)
    return members


class _Builder:
    """`sizes` are the values that the symbols had. One that depended on data is an ordinary size of an input here."""

    def __init__(self, whole: Program, holdings: Holdings, sizes: Mapping[str, int]) -> None:
        self.graph = Graph()
        self.graph.unknown = dict(whole.graph.unknown)
        self.mapping: dict[Value, Arg] = {}
        self.lost_guards: list[str] = []
        self._whole, self._holdings, self._sizes = whole, holdings, dict(sizes)
        self._program = replace(whole, graph=self.graph, inputs={}, weights={}, calls=[], origin=None)
        self._program.members = storage.plain_members()
        self._samples: list[samples.Leaf] = []
        self._restrided: dict[Value, TensorType] = {}

    def add_inputs(self, values: Sequence[Value], contents: Mapping[Value, Any], written: Collection[Value]) -> None:
        whole, graph = self._whole, self.graph
        graph.names.update(value.name for value in values)
        order = {value: at for at, value in enumerate(whole.graph.inputs)}
        for value in sorted(filter(whole.weight_of, values), key=order.__getitem__):
            self._add_weight(value, contents.get(value))
        others = [value for value in values if not whole.weight_of(value)]
        if objects := [value for value in others if not isinstance(value.type, TensorType | ScalarType)]:
            raise CannotLower(f"the part reads the object {objects[0].name}, which cannot be passed to a program")
        passed = [value for value in others if value.is_tensor]
        # PyTorch must learn each symbol from an input that is just that symbol, before any that is made from it.
        plain = [value for value in passed if value in order or _has_plain_sizes(value)]
        for symbol in sorted(_symbols_of(others) - _symbols_of(plain), key=lambda symbol: symbol.name):
            self._add_size(symbol)
        for value in dict.fromkeys([*plain, *passed]):
            self._add_tensor(value, contents[value])
        sizes = Sizes()
        for value in others:
            if isinstance(value.type, ScalarType):
                self.mapping[value] = sizes.value(value.type.value, graph.sink)
            elif value in written and value.producer:  # the caller's tensor is not the part's to change
                given = self.mapping[value]
                self.mapping[value] = copy = graph.add("aten.clone.default", {"self": given}, value.type).result
                del self._restrided[given]
                copy.type, self._restrided[copy] = given.type, value.tensor

    def _add_input(self, name: str, value_type: Type, spec: InputSpec) -> Value:
        self.graph.inputs.append(value := Value(self.graph, name, value_type))
        self._program.inputs[value] = spec
        return value

    def _add_weight(self, value: Value, contents: Any) -> None:
        spec, weight = self._whole.inputs[value], self._holdings.weights[value]
        self.mapping[value] = copy = self._add_input(value.name, value.type, spec)
        self._program.weights[spec.target] = weight
        if contents is not None:
            self._program.set_weight(copy, tensors.to_data_like(contents, value.tensor))

    def _add_size(self, symbol: Symbol) -> None:
        if symbol.name not in self._sizes:
            raise CannotLower(f"the part needs the size {symbol.name}, which no value shows")
        size_type = ScalarType("int", Sym(source(symbol), self._sizes[symbol.name]))
        self._add_input(self.graph.fresh_name(f"size_{symbol.name}"), size_type, InputSpec(InputKind.USER))
        self._samples.append(self._sizes[symbol.name])

    def _add_tensor(self, value: Value, contents: Any) -> None:
        """It is dense, as a caller's tensors are."""
        old = value.tensor
        dense = TensorType.dense(old.dtype, old.shape, old.device)
        self.mapping[value] = copy = self._add_input(value.name, dense, InputSpec(InputKind.USER))
        self._restrided[copy] = old
        self._samples.append(tensors.to_data(contents, old.device))

    def finish(self, state: Sequence[tuple[Value, OutputSpec]], results: Sequence[Value]) -> Program:
        program, graph = self._program, self.graph
        graph.outputs = [self.mapping[value] for value in (*(value for value, _ in state), *results)]
        program.outputs = [*(spec for _, spec in state), *[OutputSpec(USER_OUTPUT)] * len(results)]
        program.in_tree = Tree.of_call(len(self._samples))
        program.out_tree = Tree() if len(results) == 1 else Tree.of_sequence([Tree()] * len(results))
        program.argument_names = [value.name for value in program.user_inputs]
        is_meta = any(value.is_tensor and value.tensor.device.kind == "meta" for value in program.user_inputs)
        program.samples = MemoryBlob(b"") if is_meta else samples.of_leaves(self._samples)
        program.guards, self.lost_guards = signature.carry_guards(self._whole, program)
        self._settle_sizes()
        with Editor(program) as editor:
            for value, old in self._restrided.items():
                editor.note_strides(value, old)
        liveness.drop_unused_ranges(program)
        return program

    def _settle_sizes(self) -> None:
        program, sizes = self._program, self._sizes
        given = {symbol.name for symbol in _symbols_of(program.user_inputs)}
        fresh = (name for number in count() if (name := f"s{number}") not in sizes and name not in program.ranges)
        names = {name: next(fresh) for name in sorted(filter(depends_on_data, given))}
        bindings: dict[str, Expr] = {old: Symbol(new, _ASSUMPTIONS) for old, new in names.items()}
        known = {names.get(name, name): sizes[name] for name in given}

        def settle(size: Sym) -> Sym:
            new = size.substitute(bindings)
            assert isinstance(new, Sym)
            return Sym(new.text, new.evaluate(known) if new.symbols <= known.keys() else None)

        for value in (value for graph in self.graph.graphs() for value in graph.values()) if given else ():
            value.type = map_expressions(value.type, settle)
        for value, old in self._restrided.items():
            self._restrided[value] = replace(value.tensor, strides=_settled(old, settle).strides, offset=0)
        program.ranges = {names.get(key, key): bounds for key, bounds in program.ranges.items()}


def _settled(tensor_type: TensorType, settle: Any) -> TensorType:
    new = map_expressions(tensor_type, settle)
    assert isinstance(new, TensorType)
    return new


def _has_plain_sizes(value: Value) -> bool:
    return all(size.name for size in sizes_in(value.type) if isinstance(size, Sym))


def _symbols_of(values: Sequence[Value]) -> set[Symbol]:
    """Those of the shapes. Strides and offsets do not count, since inputs are made dense."""
    found: dict[str, Symbol] = {}
    pending: list[Expr] = [size.tree for value in values for size in sizes_in(value.type) if isinstance(size, Sym)]
    for tree in pending:
        if isinstance(tree, Symbol):
            found.setdefault(tree.name, tree)
        pending += getattr(tree, "args", ())
    return set(found.values())
