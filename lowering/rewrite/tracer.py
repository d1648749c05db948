"""Trace a rule, a plain torch function, into a template: once for each signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lowering.analysis.dependence import Dependence
from lowering.bridge import operators
from lowering.bridge.fakes import Fakes
from lowering.bridge.recorder import Recorder, Slot, Template
from lowering.errors import CannotLower, LoweringError
from lowering.ir.graph import Node, Value
from lowering.ir.leaves import leaves_of, map_leaves, strict_key
from lowering.ir.program import Data, Program
from lowering.ir.types import expressions_in


class TraceError(CannotLower):
    """A rule could not be traced for these operands. The graph is unchanged."""


class Tracer:
    """Rules are memoised by identity: pass module-level functions, and what varies as arguments.

    Arguments are values, literals of the IR, `Sym`s, and tuples (named ones too), lists and dicts of these.
    The rule receives fake tensors and torch's literals. It may branch on a size only where the answer is
    the same for all valid inputs. It declines by raising `CannotLower`; any other error of its own is a bug.
    """

    def __init__(self, program: Program) -> None:
        self.fakes = Fakes(program)
        self.dependence: Dependence | None = None  # if set, a template tells its computed operands from weights
        self._templates: dict[Any, Template | TraceError] = {}
        self._tables: dict[Any, Data] = {}

    def trace(self, rule: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Template, list[Value]]:
        """Return the template, and the values that its inputs stand for."""
        slots: dict[Value, Slot] = {}

        def abstract(leaf: Any) -> Any:
            return slots.setdefault(leaf, Slot(len(slots), leaf.type)) if type(leaf) is Value else leaf

        call = map_leaves((tuple(args), dict(kwargs)), abstract)
        computed = tuple(map(self.dependence.is_computed, slots)) if self.dependence else ()
        key = (rule, strict_key(call), computed)
        if key not in self._templates:
            try:
                self._templates[key] = Recorder(self.fakes, self._tables).record(rule, list(slots.values()), *call)
            except LoweringError as error:
                self._templates[key] = TraceError(error.message, hint=error.hint)
            except Exception as error:
                if not operators.is_refusal(error):
                    raise
                self._templates[key] = failure = TraceError(operators.describe_refusal(error))
                failure.__cause__ = error
        found = self._templates[key]
        if isinstance(found, TraceError):
            raise found
        for value, is_computed in zip(found.graph.inputs, computed, strict=False):
            assert self.dependence
            self.dependence.mark(value, is_computed)
        return found, list(slots)

    def infer(self, node: Node) -> list[Any]:
        """The types that the node's op gives for its operands, flat, with None for one that depends on data."""
        template, _ = self.trace(operators.call, (node.op, node.args, node.kwargs), {})

        def describe(leaf: Any) -> Any:
            if type(leaf) is not Value:
                return leaf
            return None if any(size.symbols & template.fresh for size in expressions_in(leaf.type)) else leaf.type

        return list(map(describe, leaves_of(template.result)))
