"""The selector behind `only=` and `skip=`: globs over module paths, and kinds such as `@attention`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate

from lowering.analysis.structure import kinds, stacks
from lowering.analysis.structure.scopes import Scope
from lowering.analysis.structure.stacks import Structure
from lowering.errors import BadInput, suggestion
from lowering.ir.graph import Node, Value
from lowering.ir.program import Program

KINDS = (
    kinds.ATTENTION, kinds.CROSS, kinds.FEEDFORWARD, kinds.NORM, kinds.LINEAR, kinds.CONVOLUTION, kinds.EMBEDDING,
    stacks.BLOCK, stacks.SPATIAL, stacks.TEMPORAL,
)  # fmt: skip


def select(program: Program, only: Sequence[str] = (), skip: Sequence[str] = ()) -> Callable[[Node], bool]:
    """Whether a node is in one of `only`, if that is given, and in none of `skip`.

    Call it before editing the graph. A node added later is judged by the module path that it inherits.
    """
    if not only and not skip:
        return lambda node: True
    structure = Structure(program)
    wanted, unwanted = Selection(program, structure, only, "only"), Selection(program, structure, skip, "skip")
    return lambda node: (not only or wanted.has_node(node)) and not unwanted.has_node(node)


class Selection:
    """The modules and weights that some selectors name. A module stands for all that is below it."""

    def __init__(self, program: Program, structure: Structure, selectors: Sequence[str], option: str) -> None:
        self._structure = structure
        self._scopes: set[Scope] = set()
        self._weights: set[Value] = set()
        self._verdicts: dict[tuple[Scope, ...], bool] = {}
        modules = [scope for scope in structure.scopes.root.walk() if scope.path]
        for selector in selectors:
            if selector.startswith("@"):
                self._scopes.update(_of_kind(selector, modules, option))
                continue
            matches = re.compile(translate(selector)).match
            scopes = [scope for scope in (structure.scopes.root, *modules) if matches(scope.path)]
            weights = [value for value in program.weight_inputs if matches(program.inputs[value].target)]
            if not scopes and not weights:
                hint = near_paths(selector, [scope.path for scope in modules])
                raise BadInput(f"{option}={selector} matches no module of {program.label}", hint=hint)
            self._scopes.update(scopes)
            self._weights.update(weights)

    def has_scope(self, scope: Scope) -> bool:
        return not self._scopes.isdisjoint(scope.lineage())

    def has_weight(self, value: Value) -> bool:
        """Whether a selector matches the weight's own name."""
        return value in self._weights

    def has_node(self, node: Node) -> bool:
        callers = self._structure.scopes.callers(node) or (self._structure.scopes.root,)
        if callers not in self._verdicts:
            self._verdicts[callers] = any(map(self.has_scope, callers))
        return self._verdicts[callers] or not self._weights.isdisjoint(node.operands)


def _of_kind(selector: str, modules: Sequence[Scope], option: str) -> list[Scope]:
    kind = selector[1:].lower()
    if kind not in KINDS:
        known = [f"@{name}" for name in KINDS]
        hint = suggestion(selector, known) or f"the kinds are {', '.join(known)}"
        raise BadInput(f"{option}={selector}: there is no such kind", hint=hint)
    if found := [scope for scope in modules if kind in scope.kinds]:
        return found
    present = [f"@{name}" for name in KINDS if any(name in scope.kinds for scope in modules)]
    hint = f"this program has {', '.join(present)}" if present else "this program has no module of a known kind"
    raise BadInput(f"{option}={selector} matches no module", hint=hint)


def near_paths(wanted: str, paths: Iterable[str]) -> str:
    """A hint for a path or glob that matches nothing. Most often its start was left out."""
    paths = list(paths)
    if not paths:
        return "the program records no modules"
    ending = re.compile(translate(f"*.{wanted}")).match
    if longer := [path for path in paths if ending(path)]:
        return f"did you mean {longer[0]}{f' or *.{wanted}' if len(longer) > 1 else ''}?"
    if "*" in wanted:
        paths = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path) for path in paths))
    names = {path.rpartition(".")[2] for path in paths}
    return (
        suggestion(wanted, paths)
        or suggestion(f"*.{wanted.rpartition('.')[2]}", sorted(f"*.{name}" for name in names))
        or "`lower-model inspect --blocks` shows the modules"
    )
