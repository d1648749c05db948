"""State that the caller threads through the calls: it passes `state`, a dict by name, and gets `(outputs, state)`.

Its tensors are the last user inputs and the last user outputs, in the order of the names in the program's record.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace

from lowering.errors import BadInput, CannotLower, TooNew
from lowering.ir import samples, signature
from lowering.ir.program import Data, Program
from lowering.ir.trees import MAPPINGS, Tree

KEY, VERSION = "stateless", 1
ARGUMENT = "state"


def names_of(program: Program) -> list[str]:
    match program.annotations.get(KEY):
        case None:
            return []
        case {"version": int(version)} if version > VERSION:
            raise TooNew(f"{program.label}: its state was made explicit by a newer lower-model")
        case {"state": list(names)} if len(names) <= min(len(program.user_inputs), len(program.user_outputs)):
            return list(map(str, names))
    raise BadInput(f"{program.label}: the record of its state is malformed")


def extend_call(program: Program, contents: dict[str, Data]) -> None:
    """Add these names to the call specs and the samples. The caller adds the inputs and outputs afterwards."""
    earlier = names_of(program)
    positional, keywords = program.in_tree.children
    if not earlier and ARGUMENT in (name for name, _, _ in signature.arguments(program)):
        raise CannotLower(f"the program has an argument called {ARGUMENT} already", hint="export it under another name")
    state = _dict_of([*earlier, *contents])
    children = dict(zip(keywords.keys, keywords.children, strict=True)) | {ARGUMENT: state}
    program.samples = samples.add_to_dict(program, ARGUMENT, contents)
    program.in_tree = replace(program.in_tree, children=(positional, _dict_of(list(children), list(children.values()))))
    program.out_tree = Tree.of_sequence([program.out_tree.children[0] if earlier else program.out_tree, state])
    if program.argument_names is not None and not earlier:
        program.argument_names = [*program.argument_names, ARGUMENT]
    program.annotate(KEY, {"version": VERSION, "state": [*earlier, *contents]})


def _dict_of(keys: Sequence[str], children: Sequence[Tree] = ()) -> Tree:
    return Tree(MAPPINGS[0], json.dumps(list(keys)), tuple(children or [Tree()] * len(keys)))
