"""A target: the ops, dtypes and ranks that a back end takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lowering.ir.expressions import Sym, depends_on_data
from lowering.ir.graph import Node, Value
from lowering.ir.types import DType
from lowering.targets.forms import Form, facts_of, reads_dequantized


@dataclass(frozen=True)
class Limits:
    """What one op takes, or what all do. None stands for no limit."""

    dtypes: frozenset[DType] | None = None
    max_rank: int | None = None
    refuses: tuple[Form, ...] = ()

    def objection(self, node: Node, is_computed: Callable[[Value], bool]) -> str:
        for value in (*node.operands, *node.results):
            if not value.is_tensor:
                continue
            if self.dtypes is not None and value.tensor.dtype not in self.dtypes:
                return f"takes no {value.tensor.dtype} in {node.site.op}"
            if self.max_rank is not None and value.tensor.rank > self.max_rank:
                return f"takes at most {self.max_rank} axes in {node.site.op}"
        facts = facts_of(node, is_computed) if self.refuses else frozenset()
        refused = next((form for form in self.refuses if form <= facts), None)
        return f"refuses {node.site.op} with {' and '.join(sorted(refused))}" if refused else ""


class Ban(NamedTuple):
    """A form of an op that is refused, whatever a table says. The empty form stands for every call."""

    op: str  # an overload or a packet
    form: Form

    def __str__(self) -> str:
        return "/".join([self.op, *sorted(self.form)])


@dataclass(frozen=True)
class Preferences:
    """What is quick on a back end, among the forms that it takes."""

    avoids: tuple[Ban, ...] = ()
    folds: bool = False  # whether constants must be folded for it, since it would compute them on every call
    weight_kernel: str = ""  # the form of integer weights that it has kernels for: "dynamic" or "blocks"
    unsigned: bool = False  # whether its integer kernels want activations and weights in uint8
    stft: str = "factored"  # or "convolution" or "product", for short frames
    delegated: tuple[Ban, ...] = ()  # what its quick delegate takes, if it runs the rest on reference kernels

    def is_slow(self, node: Node, is_computed: Callable[[Value], bool]) -> bool:
        """A call on quantized values stays as its quantizer left it: XNNPACK crashes on a float transpose of one."""
        return not reads_dequantized(node) and _is_among(self.avoids, node, is_computed)

    def is_delegated(self, node: Node, is_computed: Callable[[Value], bool]) -> bool:
        return _is_among(self.delegated, node, is_computed)


FORM_LISTS = ("avoids", "delegated")  # among the preferences


def _is_among(calls: tuple[Ban, ...], node: Node, is_computed: Callable[[Value], bool]) -> bool:
    forms = [call.form for call in calls if call.op in (node.op, node.packet)]
    return any(not form or form <= facts_of(node, is_computed) for form in forms)


@dataclass(frozen=True, eq=False)
class Target:
    """With its defaults, it takes everything."""

    name: str = "the target"
    description: str = ""
    backend: str = ""  # the built-in target whose converter and runtime serve this one; empty if none does
    probed: str = ""  # the packages and versions that were measured
    ops: Mapping[str, Limits] | None = None  # by overload or packet; None for all ops
    without: frozenset[str] = frozenset()  # overloads or packets that it lacks, whatever `ops` says
    limits: Limits = field(default_factory=Limits)  # of every op
    dynamic: bool = True  # whether an input's sizes may change from call to call
    data_dependent: bool = True  # whether a size may depend on a tensor's contents
    state: bool = True  # whether a call may write to buffers
    writes_inputs: bool = True  # with `state`, whether a call may write to inputs too
    takes_constants: bool = True  # whether weights may lie outside `state_dict`
    moves_codes: bool = False  # whether it moves and pools quantized values as codes, and so cannot rescale them there
    requantizes: bool = True  # whether a Q may read a DQ
    preferences: Preferences = Preferences()
    bans: tuple[Ban, ...] = ()  # from its files, or the known faults of a built-in one
    learnt: tuple[Ban, ...] = ()  # from its back end, in this run
    files: tuple[Path, ...] = ()  # the user's files that it was read from

    def objection(self, node: Node, is_computed: Callable[[Value], bool] = lambda value: False) -> str:
        """Why the back end does not take a node, to follow the target's name; empty if it does."""
        own = Limits() if self.ops is None else self.ops.get(node.op) or self.ops.get(node.packet)
        if own is None or node.op in self.without or node.packet in self.without:
            return f"has no kernel for {node.site.op}"
        if not self.data_dependent and _makes_size_from_data(node):
            return f"takes no size that depends on data, as from {node.site.op}"
        forms = self.banned_forms(node.op)
        if frozenset() in forms:
            return f"refuses {node.site.op}"
        objection = self.limits.objection(node, is_computed) or own.objection(node, is_computed)
        return objection or (Limits(refuses=forms).objection(node, is_computed) if forms else "")

    def banned_forms(self, op: str) -> tuple[Form, ...]:
        return tuple(ban.form for ban in (*self.bans, *self.learnt) if ban.op in (op, op.rpartition(".")[0]))


def _makes_size_from_data(node: Node) -> bool:
    return bool(_data_sizes(node.results) - _data_sizes(list(node.operands)))


def _data_sizes(values: list[Value]) -> set[str]:
    sizes = (size for value in values if value.is_tensor for size in value.tensor.shape if isinstance(size, Sym))
    return {symbol for size in sizes for symbol in size.symbols if depends_on_data(symbol)}
