"""The one way to change a graph: call a rule before a node, or put new values in a node's place.

    with Editor(program) as editor:
        editor.expand(node, rule, *node.args)

The editor hands annotations on, gives new nodes their origin, keeps what shares memory, and at the end of the block
makes strides true again and removes what is dead. It imports torch only when a rule must be traced.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Self

from lowering.analysis import liveness
from lowering.analysis.memory import Memory
from lowering.errors import CannotLower, Problem
from lowering.ir.acceptance import can_be_equal
from lowering.ir.graph import Arg, Node, Value
from lowering.ir.leaves import leaves_of
from lowering.ir.ops import effects
from lowering.ir.program import Data, Program
from lowering.ir.types import TensorType, Type
from lowering.rewrite.sharing import Sharing
from lowering.rewrite.splicing import Splicer

if TYPE_CHECKING:
    from lowering.bridge.recorder import Template
    from lowering.rewrite.tracer import Tracer


class Editor:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.added: set[Node] = set()
        self.restrided: dict[Value, TensorType] = {}  # new values, with the type that their users were given
        self.may_go: Callable[[Node], bool] | None = self.added.__contains__  # the nodes to remove at the end, if dead
        self.sharing = Sharing(self)
        self.notes: list[Problem] = []  # of the rules that were called, each at the first place where it holds
        self._noted: set[Template] = set()
        self._constants: dict[tuple[TensorType, bytes], Value] = {}
        self._constant_of: dict[Data, Value] = {}
        self._splicer = Splicer(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self.settle()
            if self.may_go:
                liveness.remove_dead_nodes(self.program, self.may_go)
            self.program.remove_weights(value for value in self.constants if value.is_defined and not value.is_used)

    @cached_property
    def tracer(self) -> Tracer:
        from lowering.rewrite.tracer import Tracer

        return Tracer(self.program)

    @cached_property
    def memory(self) -> Memory:
        """Of the graph as it was when first asked. A value that replaced another stands for that one."""
        return Memory.of(self.program)

    def forget_memory(self) -> None:
        """Call it after an edit that adds or removes writes."""
        vars(self).pop("memory", None)

    @property
    def constants(self) -> Collection[Value]:
        """The weights that rules added."""
        return self._constants.values()

    def constant(self, name: str, data: Data) -> Value:
        """A weight with these contents. Equal ones are shared."""
        if data not in self._constant_of:
            key = (data.type, sha256(data.blob.read()).digest())
            if key not in self._constants:
                self._constants[key] = self.program.add_weight(name, data)
            self._constant_of[data] = self._constants[key]
        return self._constant_of[data]

    def call(
        self,
        rule: Callable[..., Any],
        *args: Any,
        before: Node,
        like: Node | None = None,
        kwargs: Mapping[str, Any] | None = None,
        share: bool = False,
        expect: Sequence[Type | None] = (),
    ) -> Any:
        """Insert what `rule(*args, **kwargs)` does, and return its result with values for tensors.

        New nodes take the module path and source line of `like`, or else of `before`. With `share`, a pure op
        that an earlier shared call made is used again: for calls made in graph order, on memory that is never
        written. `expect` has a type for each result, from which data-dependent sizes take their names.
        """
        template, operands = self.tracer.trace(rule, args, kwargs or {})
        if template.notes and template not in self._noted:
            self._noted.add(template)
            self.notes += (Problem(text, (like or before).site) for text in template.notes)
        return self._splicer.splice(template, operands, before, like or before, share, expect)

    def expand(
        self,
        node: Node,
        rule: Callable[..., Any],
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        inner: Sequence[Node] = (),
    ) -> list[Node]:
        """Replace a node by a rule that gives its results, and return the new nodes. `inner` nodes go with it."""
        graph, start, end = node.graph, node.previous, node.next
        assert graph is not None
        expect = [value.type for value in node.results]
        results = self.call(rule, *args, kwargs=kwargs, before=node, like=(*inner, node)[0], expect=expect)
        made = nodes_between(start, node)
        try:
            if any(type(leaf) is Value and leaf.producer is node for leaf in leaves_of(results)):
                raise CannotLower("nothing else gives this size")
            self.replace(node, results, heir=made[-1] if made else None, inner=inner)
        except CannotLower:
            graph.remove(*nodes_between(start, node))  # with any copy that an earlier result was given
            raise
        made = nodes_between(start, end)
        graph.remove(*reversed(inner))
        return made

    def replace(
        self, node: Node, results: Any, *, heir: Node | None, inner: Sequence[Node] = (), is_checked: bool = True
    ) -> None:
        """Make the node's users take `results`, which are already in the graph, and remove it.

        `heir` takes the node's annotations, and `inner` are earlier nodes whose work the results include. If a result
        must share memory and cannot, it raises `CannotLower`. Without `is_checked`, the caller answers for the
        results' types and memory.
        """
        graph = node.graph
        assert graph is not None
        news = [leaf for leaf in leaves_of(results) if leaf is not None]
        changes = dict(zip(node.results, news, strict=is_checked and bool(node.results)))
        operands = [value for reader in (*inner, node) for value in reader.operands]
        written_results = node.results if effects.is_known(node) and effects.written_by(node) else ()
        for old, new in changes.items():
            if is_checked and type(new) is Value and old.is_tensor:
                self._check_type(old, new)
                changes[old] = self.sharing.mend(node, old, new, operands)
                if old in written_results:  # later rules must see that the new name is written too
                    self.memory.stand_in(old, new)
        if heir is None and node.annotations and changes:  # the op does nothing, but its annotations need a node
            old = node.results[0]
            heir = graph.add("aten.alias.default", {"self": changes[old]}, changes[old].type, before=node)
            changes[old] = heir.result
        if heir is not None:
            hand_over(node, heir)
        for old, new in changes.items():
            if is_checked:
                self.substitute(old, new)
            else:
                old.replace_uses(new)
        graph.remove(node)

    def substitute(self, old: Value, new: Arg) -> None:
        """Make the users of `old` take `new`, which has the same dtype and shape and may have other strides."""
        if type(new) is Value and old.is_tensor:
            self._check_type(old, new)
            if new.producer in self.added and old.tensor.shape != new.tensor.shape:  # two spellings of one size
                new.type = replace(new.tensor, shape=old.tensor.shape)
            self.note_strides(new, old.tensor)
        old.replace_uses(new)

    def _check_type(self, old: Value, new: Value) -> None:
        was, now = old.tensor, new.tensor
        fits = partial(can_be_equal, self.program)
        if (was.dtype, was.rank) != (now.dtype, now.rank) or not all(map(fits, was.shape, now.shape)):
            raise AssertionError(f"a rule gave {now} for {old!r}")

    def note_strides(self, value: Value, expected: TensorType) -> None:
        """The value's users were given `expected`, and it may lie in memory in another way."""
        if not expected.lies_like(value.tensor):
            self.restrided.setdefault(value, expected)

    def settle(self) -> None:
        """Make the strides downstream of each edit true. The end of the block does; call it to read them sooner."""
        if self.restrided:
            from lowering.rewrite import strides

            strides.settle(self)
            self.restrided.clear()
            self.forget_memory()


def hand_over(node: Node, heir: Node) -> None:
    for key, data in node.annotations.items():
        heir.annotate(key, data)


def nodes_between(first: Node, last: Node) -> list[Node]:
    """Without either."""
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes
