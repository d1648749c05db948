"""Find in a back end's exception the one line that matters, and the node that it is about."""

from __future__ import annotations

import re
import traceback

from torch.fx import Node

from lowering.targets.backends.messages import Refusal

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# OpenVINO starts with the C++ places that an error went through, and may end in a summary.
_PREAMBLE = re.compile(r"Exception from |Check '.*' failed at |FrontEnd API failed|Model wasn't fully converted|-*$")


def explain(error: BaseException) -> Refusal:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    line = _choose_line(chain[-1])
    if node := _find_node(chain):
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return Refusal(line, node.name, modules[-1] if modules else "", node.meta["stack_trace"])
    return Refusal(line)


def _choose_line(error: BaseException) -> str:
    text = _COLOUR.sub("", str(error))
    lines = [line.strip() for line in text.rpartition("\nSummary:\n")[2].splitlines()]
    first, *rest = [line.removeprefix("-- ") for line in lines if not _PREAMBLE.match(line)] or [type(error).__name__]
    line = f"{first} {rest[0]}" if rest and first.endswith(":") else first
    return f"{type(error).__name__}: {line}" if isinstance(error, LookupError) else line


def _find_node(chain: list[BaseException]) -> Node | None:
    """The innermost that a frame was working on. Walkers of fx graphs call it `node` or `n`."""
    for error in reversed(chain):
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            code = frame.f_code
            for name in {"node", "n"}.intersection(code.co_varnames[: code.co_argcount]):
                node = frame.f_locals.get(name)
                if isinstance(node, Node) and node.meta.get("stack_trace"):
                    return node
    return None
