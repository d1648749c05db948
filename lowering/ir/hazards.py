"""What stock PyTorch would execute in a file that is harmless here. Imports no torch.

Shape expressions, guards and names that could run code are not listed: such a file is refused when it is read.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from lowering.archive.pickles import read_saved
from lowering.errors import BadInput
from lowering.ir import targets
from lowering.ir.codec.text import BREAKS_OUT
from lowering.ir.graph import Operator
from lowering.ir.program import Program
from lowering.ir.trees import Tree
from lowering.ir.types import LiteralType

# What `torch.load(weights_only=True)` admits. For anything else, stock load tries again with no restriction.
_PLAIN_GLOBAL = re.compile(
    r"collections\.(OrderedDict|Counter)|_codecs\.encode|(builtins|__builtin__)\.(bytearray|set|complex)"
    r"|torch\.(Size|Tensor|device|\w+Storage|storage\.(Unt|T)ypedStorage|nn\.parameter\.Parameter)"
    r"|torch\.(bool|(b?float|u?int|complex|bits)[0-9]\w*|serialization\._get_layout|_tensor\._rebuild_from_type_v2)"
    r"|torch\._utils\._rebuild_(tensor(_v2|_v3)?|parameter(_with_state)?|sparse_tensor|meta_tensor_no_storage)"
)
_ALWAYS_UNPICKLED = ("custom_obj_", "opaque_obj_")


def find(program: Program) -> list[str]:
    """One sentence for each thing that `torch.export.load`, or a call of its result, would execute."""
    found = list(_in_members(program))
    for model in program.models:
        sentences = (*_in_samples(model), *_in_weights(model), *_in_call_specs(model), *_in_graph(model))
        found += (f"model {model.name}: {sentence}" if program.others else sentence for sentence in sentences)
    return found


def _abridge(names: Collection[str]) -> str:
    shown = ", ".join(name[:80] for name in sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def _in_members(program: Program) -> Iterator[str]:
    if compiled := [name for name in program.members if name.startswith("data/aotinductor/")]:
        yield f"the archive holds AOTInductor code, which torch.export.load would load and run: {_abridge(compiled)}"
    if strays := [name for name in program.members if name.startswith("models/")]:
        yield f"torch.export.load would open as a program what was not checked as one: {_abridge(strays)}"


def _in_samples(program: Program) -> Iterator[str]:
    if not program.samples.size:
        return
    try:
        named = map(str, read_saved(program.samples, "the sample inputs").globals)
    except BadInput:
        program.samples.check()  # damage is an error, not a warning
        yield "the sample inputs are not plain data, and torch.export.load would unpickle them with no restriction"
        return
    if foreign := [name for name in named if not _PLAIN_GLOBAL.fullmatch(name)]:
        yield f"the sample inputs are a pickle that torch.export.load would run, calling {_abridge(foreign)}"


def _in_weights(program: Program) -> Iterator[str]:
    weights = program.weights.items()
    if pickled := [
        name for name, weight in weights if weight.is_pickled or weight.file_name.startswith(_ALWAYS_UNPICKLED)
    ]:
        yield f"torch.export.load would unpickle these weights with no restriction: {_abridge(pickled)}"


def _in_call_specs(program: Program) -> Iterator[str]:
    trees = [program.in_tree, program.out_tree]
    for call in program.calls:
        if signature := call.fields.get("signature"):
            trees += (Tree.loads(signature[side]) for side in ("in_spec", "out_spec"))
    if modules := {module for tree in trees for node in tree.walk() for module in _imports(node.context)}:
        yield f"the call spec makes torch.export.load import {_abridge(modules)}"
    texts = [key for tree in program.in_tree.walk() for key in tree.keys]
    texts += (value.type.value for value in program.user_inputs if isinstance(value.type, LiteralType))
    if pasted := {repr(text) for text in texts if isinstance(text, str) and BREAKS_OUT.search(text)}:
        yield f"PyTorch would paste these keys or values of inputs into Python source, unescaped: {_abridge(pasted)}"


def _imports(context: Any) -> list[str]:
    """The modules of a defaultdict's factory, and of enums among a container's keys."""
    if isinstance(context, dict):
        module = context.get("default_factory_module", "builtins")
        return [] if module == "builtins" else [str(module)]
    modules: list[str] = []

    def note(entry: dict[str, Any]) -> None:
        if "__enum__" in entry:
            modules.append(str(entry.get("fqn")).partition(":")[0])

    try:
        json.loads(context, object_hook=note)
    except (TypeError, ValueError, RecursionError):
        pass  # PyTorch stops at the same place, having imported what came before
    return modules


def _in_graph(program: Program) -> Iterator[str]:
    called: set[str] = set()
    for node in program.graph.walk():
        called.add(node.target)
        if node.op.startswith("higher_order."):
            called.update(argument.value.target for argument in node.arguments if type(argument.value) is Operator)
    if functions := [target for target in called if not targets.is_operator(target)]:
        yield f"the graph calls Python functions that are not operators: {_abridge(functions)}"
    if reaching := [target for target in called if targets.touches_files(target)]:
        yield f"the graph calls operators that read or write files: {_abridge(reaching)}"
