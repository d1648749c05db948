"""The nodes that a module's path, or two ends, stand for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from lowering.analysis.dependence import Dependence
from lowering.analysis.memory import Memory, origin
from lowering.analysis.structure.scopes import Scope, Scopes, plain_path
from lowering.analysis.structure.selection import near_paths
from lowering.errors import BadInput, suggestion
from lowering.ir.graph import Node, Value, values_in
from lowering.ir.ops import effects, families
from lowering.ir.program import Program
from lowering.support.sections import plural

# With these a stored weight becomes the one that a layer reads.
_PREPARING = effects.VIEWS | effects.MAYBE_VIEWS | families.CASTS | families.aten("lift_fresh_copy")


class Chooser:
    def __init__(self, program: Program, memory: Memory, call: int) -> None:
        self.warnings: list[str] = []
        self._program, self._memory, self._call = program, memory, call
        self._scopes, self._is_computed = Scopes(program), Dependence(program).is_computed
        self._values = {value.name: value for value in program.graph.values()}

    def of_modules(self, patterns: Sequence[str]) -> set[Node]:
        nodes = {node for pattern in patterns for node in self._find_module("module", pattern)}
        return nodes.union(*(self._find_preparation(value) for node in nodes for value in node.operands))

    def between(self, starts: Sequence[str], ends: Sequence[str]) -> tuple[set[Node], list[Value]]:
        """The nodes that lead to the ends, less those that do not follow from a start; and the ends' values."""
        results = [value for name in ends for value in self._find_ends(name)]
        results = results or [value for value in values_in(self._program.user_outputs) if value.is_tensor]
        given = {self._values[name] for name in starts if name in self._values}
        first = {node for name in starts if name not in self._values for node in self._find_module("from", name)}
        following = self._find_following(given, first) if starts else set(self._program.graph)
        if stray := [value for value in results if value.producer not in following]:
            if ends or len(stray) == len(results):
                raise BadInput(f"no node leads from {' or '.join(starts) or 'the inputs'} to {stray[0].name}")
            results = [value for value in results if value not in stray]
        nodes: set[Node] = set()
        pending = [(value, self._program.graph.sink) for value in results]
        for value, reader in pending:
            writers = self._memory.writers(value)[: self._memory.version(value, reader)]
            is_constant = value.is_tensor and not self._is_computed(value) and not self._is_state(value)
            for node in writers if value in given else (value.producer, *writers):
                if node and node not in nodes and (node in following or is_constant or self._views_state(node)):
                    nodes.add(node)
                    pending += ((operand, node) for operand in node.operands)
        if not ends:  # what is written to state is a result too
            nodes.update(self._find_state_writers(following))
        return nodes, list(dict.fromkeys(results))

    def _is_state(self, value: Value) -> bool:
        return self._memory.is_written(value) and bool(self._program.weight_of(origin(value)))

    def _views_state(self, node: Node) -> bool:
        return node.packet in effects.VIEWS and self._is_state(node.operands[0])

    def _find_state_writers(self, following: set[Node]) -> set[Node]:
        program = self._program
        pending = [node for value in program.graph.inputs for node in self._memory.writers(value)]
        pending += (value.producer for value in values_in(program.graph.outputs) if value.producer)
        found: set[Node] = set()
        for node in pending:
            if node in following and node not in found:
                found.add(node)
                pending += (value.producer for value in node.operands if value.producer)
        return found

    def _find_following(self, given: set[Value], first: set[Node]) -> set[Node]:
        following, reached = set[Node](), set(given)
        changed: set[Value] = set()  # the memory that a following node has written
        for node in self._program.graph:
            if node in first or any(
                value in reached or self._memory.group(value) in changed for value in node.operands
            ):
                if given.isdisjoint(node.results):
                    following.add(node)
                    reached.update(node.results)
                    changed.update(map(self._memory.group, effects.written_by(node)))
        return following

    def _find_ends(self, name: str) -> list[Value]:
        if name in self._values:
            if not self._values[name].is_tensor:
                raise BadInput(f"to={name} is a number, and a part gives only tensors")
            return [self._values[name]]
        nodes = self._find_module("to", name)
        members = set(nodes)
        made = (value for node in nodes for value in node.results if value.is_tensor)
        return [value for value in made if not members.issuperset(value.uses)]

    def _find_module(self, option: str, pattern: str) -> list[Node]:
        modules = [scope for scope in self._scopes.root.walk() if scope.path]
        matches = re.compile(translate(pattern)).match
        scopes = [scope for scope in modules if scope.path == pattern] or [s for s in modules if matches(s.path)]
        if not scopes:
            what = "module" if option == "module" else "value or module"
            near = suggestion(pattern, self._values) if option != "module" and "." not in pattern else ""
            hint = near or near_paths(pattern, [scope.path for scope in modules])
            raise BadInput(f"{option}={pattern} matches no {what} of {self._program.label}", hint=hint)
        outermost = [scope for scope in scopes if not any(above in scopes for above in list(scope.lineage())[1:])]
        if not (nodes := [node for scope in outermost for node in self._find_call(scope)]):
            raise BadInput(
                f"{option}={pattern} has no node of its own: it is never called, or only inside control flow"
            )
        return nodes

    def _find_call(self, scope: Scope) -> list[Node]:
        calls: dict[str, list[Node]] = {}
        key = ""
        for node in self._program.graph:
            if self._scopes.runs_in(scope, node):
                own = (module.call for module in node.modules if plain_path(module.path) == scope.path)
                if (found := next(own, key)) != key and not key and calls:  # a quantizer's nodes name no call
                    calls[found] = calls.pop(key)
                calls.setdefault(key := found, []).append(node)
        if calls and self._call > len(calls):
            raise BadInput(f"{scope.path} has {plural(len(calls), 'call')}, and so no call {self._call}")
        if len(calls) > 1:
            self.warnings.append(f"{scope.path} runs {len(calls)} times, and this is call {self._call}")
        return list(calls.values())[self._call - 1] if calls else []

    def _find_preparation(self, value: Value) -> Iterable[Node]:
        """The nodes that dequantize, cast or view a weight to give this value; none if it is made otherwise."""
        nodes, pending = [], [value]
        for earlier in pending:
            if node := earlier.producer:
                if node.packet not in _PREPARING and not node.op.startswith(families.QUANTIZING_PREFIXES):
                    return []
                nodes.append(node)
                pending += node.operands
            elif not self._program.weight_of(earlier):
                return []
        return nodes
