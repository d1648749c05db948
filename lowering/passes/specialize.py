from __future__ import annotations

import re
from dataclasses import dataclass

from lowering.errors import BadInput, CannotLower, suggestion
from lowering.ir import acceptance, naming, signature
from lowering.ir.call_text import range_text
from lowering.ir.expressions import Sym
from lowering.ir.graph import Value
from lowering.ir.program import Program
from lowering.ir.sizes import bind_sizes
from lowering.ir.types import ScalarType, TensorType, map_expressions, sizes_in
from lowering.passes.base import Changes, Fidelity, Pass, Phase, Trait, option
from lowering.support.sections import Table, plural

Shape = tuple[int | None, ...]  # None for a size that is to stay as it is
_ENTRY = re.compile(r"(.+):((?:\d{1,18}|[_?*])(?:x(?:\d{1,18}|[_?*]))*)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Specialize(Pass):
    """Fix dynamic sizes, and fold what follows from them.

    Inputs that share a size follow, and the sample inputs are made anew. An input or symbol that is named several
    times gives as many models in one archive, which store their weights once.
    """

    name = "specialize"
    fidelity = Fidelity.EXACT
    phase = Phase.BIND
    traits = (Trait.REWRITES, Trait.FOLDS, Trait.FIXES_SIZES, Trait.CHANGES_SHAPES)

    shapes: tuple[str, ...] = option((), "As input_ids:1x128, or s70:128. By default, all sizes of the samples.")
    names: tuple[str, ...] = option((), "The models' names, as prefill+decode. In a .pte they are its methods.")

    def __post_init__(self) -> None:
        count = len(self._read_variants())
        if self.names and (len(set(self.names)), len(self.names)) != (count, count):
            raise BadInput(f"specialize: shapes gives {plural(count, 'model')}, and names must name each once")
        if odd := [name for name in self.names if not (name.isascii() and name.isidentifier())]:
            raise BadInput(f"specialize: a model's name has only letters, digits and _, unlike {odd[0]!r}")

    def _read_variants(self) -> list[dict[str, Shape]]:
        given: dict[str, list[Shape]] = {}
        for entry in self.shapes:
            if not (found := _ENTRY.fullmatch(entry)):
                hint = "write input_ids:1x128, with _ for a size that stays, or s70:128"
                raise BadInput(f"specialize: {entry!r} is no name with a shape", hint=hint)
            sizes = found[2].lower().split("x")
            given.setdefault(found[1], []).append(tuple(int(size) if size.isdecimal() else None for size in sizes))
        count = max(map(len, given.values()), default=1)
        if uneven := [name for name, shapes in given.items() if len(shapes) not in (1, count)]:
            raise BadInput(f"specialize: give {uneven[0]} one shape, or one for each of the {count} models")
        return [{name: shapes[at % len(shapes)] for name, shapes in given.items()} for at in range(count)]

    def apply(self, program: Program) -> Changes:
        from lowering.rewrite.folding import folder
        from lowering.rewrite.folding.storing import Policy

        variants = [_find_sizes(program, variant) for variant in self._read_variants()]
        if program.others and (variants[1:] or self.names):
            raise BadInput(f"{program.label} has several models already, so it takes one set of shapes and no names")
        names = self.names or [program.name, *(f"{program.name}_{at}" for at in range(1, len(variants)))]
        models, nodes = [program, *(program.copy() for _ in variants[1:])], program.graph.node_count
        rows, is_exact = [], True
        for model, name, sizes in zip(models, names, variants, strict=True):
            is_exact &= folder.fold(model, Policy(65536), {}, sizes).is_exact
            model.name = name
            rows.append((name, ", ".join(f"{symbol}={size}" for symbol, size in sizes.items()), model.graph.node_count))
        program.others += models[1:]
        left = sorted(_symbols_of_inputs(program))
        return Changes(
            f"fixed {plural(len(variants[0]), 'size')}" + (f", in {len(models)} models" if models[1:] else ""),
            counts={"sizes": len(variants[0]), "models": len(models), "nodes": nodes - program.graph.node_count},
            tables=[Table("", ("model", "sizes", "nodes"), rows)],
            data={"models": [{"name": name, "sizes": sizes} for name, sizes in zip(names, variants, strict=True)]},
            warnings=[f"still dynamic: {', '.join(left)}"] if left else [] if variants[0] else ["no size was dynamic"],
            fidelity=None if is_exact else Fidelity.ROUNDING,
        )


def _symbols_of_inputs(program: Program) -> set[str]:
    sizes = (size for value in program.user_inputs for size in sizes_in(value.type))
    return {symbol for size in sizes if isinstance(size, Sym) for symbol in size.symbols}


def _find_sizes(program: Program, variant: dict[str, Shape]) -> dict[str, int]:
    """The value of each symbol that the shapes fix."""
    symbols, inputs = _symbols_of_inputs(program), naming.input_by_name(program)
    sizes = {} if variant else bind_sizes((value.type, None) for value in program.user_inputs)
    asked: list[tuple[str, Sym | int | float, int]] = []
    for name, shape in variant.items():
        if name not in inputs and name not in symbols:
            known = [*(value.name for value in program.user_inputs), *sorted(symbols)]
            hint = suggestion(name, [*inputs, *symbols]) or f"there are {', '.join(known)}"
            raise BadInput(f"there is no input or dynamic size {name!r}", hint=hint)
        declared = sizes_in(inputs[name].type) if name in inputs else [Sym(f"Symbol({name!r})")]
        if len(declared) != len(shape):
            what = inputs[name].type if name in inputs else "one number"
            raise BadInput(f"{name} is {what}, so it takes {plural(len(declared), 'size')}, not {len(shape)}")
        asked += ((name, size, wanted) for size, wanted in zip(declared, shape, strict=True) if wanted is not None)
    sizes |= bind_sizes((ScalarType("int", size), [wanted]) for _, size, wanted in asked)
    for name, size, wanted in asked:
        if (found := size.substitute(sizes) if isinstance(size, Sym) else size) != wanted:
            why = f"which is {found} here" if isinstance(size, Sym) else "which export has fixed"
            raise CannotLower(f"{name} cannot have the size {wanted} in place of {size}, {why}")
    _check_accepted(program, sizes)
    return sizes


def _check_accepted(program: Program, sizes: dict[str, int]) -> None:
    hint = "`lower-model inspect` shows the sizes that the program allows"
    for key, size in acceptance.out_of_range(program, sizes):
        raise CannotLower(f"the size {key} would be {size}, and must be {range_text(*program.ranges[key])}", hint=hint)
    given: dict[Value, object] = {}
    for value in program.user_inputs:
        fixed = map_expressions(value.type, lambda size: size.substitute(sizes))
        if isinstance(fixed, TensorType) and fixed.is_static:
            given[value] = fixed
        elif isinstance(fixed, ScalarType) and not isinstance(fixed.value, Sym):
            given[value] = fixed.value
    for guard in signature.failed_guards(program, given):
        raise CannotLower(f"these sizes break the program's guard {guard}", hint=hint)
