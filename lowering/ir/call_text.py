"""A program's call as text for people: its arguments, their nesting, and the ranges of its sizes."""

from __future__ import annotations

from lowering.ir.graph import Value
from lowering.ir.program import USER_OUTPUT, Program
from lowering.ir.signature import arguments, input_paths
from lowering.ir.trees import Path, Tree


def input_names(program: Program) -> dict[Value, str]:
    """Each user input as the caller knows it, whatever the graph calls it."""
    return dict(zip(program.user_inputs, map(path_text, input_paths(program)), strict=True))


def path_text(path: Path) -> str:
    """("cache", 0, "keys") as `cache[0].keys`."""
    steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]" for key in path)
    return "".join(steps).removeprefix(".")


def tree_text(tree: Tree) -> str:
    """The nesting of a call's arguments or results, with _ for each leaf."""
    if tree.type is None:
        return "_"
    children = list(map(tree_text, tree.children))
    if is_named := tree.keys != tuple(range(len(children))) or tree.type == "builtins.dict":
        children = [f"{key!r}: {child}" for key, child in zip(tree.keys, children, strict=True)]
    inner = ", ".join(children)
    if tree.type == "builtins.tuple":
        return f"({inner},)" if len(children) == 1 else f"({inner})"
    if tree.type in ("builtins.list", "builtins.dict"):
        return f"{{{inner}}}" if is_named else f"[{inner}]"
    return f"{tree.type}{'' if is_named or tree.context in (None, 'null') else f'<{tree.context}>'}({inner})"


def call_text(program: Program) -> str:
    """The arguments as the export passed them: `(x, cache=[_, _], *, mask)`."""
    words = [name if tree.type is None else f"{name}={tree_text(tree)}" for name, tree, _ in arguments(program)]
    positional, keywords = program.in_tree.children
    if keywords.children:
        words.insert(len(positional.children), "*")
    return f"({', '.join(words)})"


def range_text(low: int | None, high: int | None) -> str:
    if low is None:
        return "any" if high is None else f"at most {high}"
    return f"at least {low}" if high is None else f"{low} to {high}"


def output_names(program: Program) -> list[str]:
    """Each user output by its position, unless it is returned under a key or is a gradient."""
    specs = [spec for spec in program.outputs if spec.kind == USER_OUTPUT]
    has_gradients = any(spec.is_gradient for spec in specs)  # then the results are the first of a pair
    names = []
    for position, (spec, path) in enumerate(zip(specs, program.out_tree.paths(), strict=True)):
        keys = path[1:] if has_gradients else path
        is_keyed = any(isinstance(key, str) for key in keys)
        names.append(spec.label if spec.is_gradient else path_text(keys) if is_keyed else str(position))
    return names
