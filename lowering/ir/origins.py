"""Read where a node came from: its stack of modules, and its line in the user's source."""

from __future__ import annotations

import re
from functools import cache
from typing import NamedTuple

_ENTRY = re.compile(r"((?:[^,\[(]|\[[^\]]*\]|\([^)]*\))*),(.*),([^,]*)", re.DOTALL)
_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in [^\n]*(?:\n {4}([^\n]*))?')
_NOT_THE_USERS = re.compile(r"[/\\]torch[/\\]|^<eval_with_key>")
_PLACEHOLDER = "_empty_nn_module_stack_from_metadata_hook"


class Module(NamedTuple):
    path: str  # "model.layers.0.mlp"; empty for the root
    class_name: str  # qualified
    call: str  # tells apart the calls of a module that runs more than once


@cache
def modules_of(stack: str) -> tuple[Module, ...]:
    entries = (_ENTRY.fullmatch(entry) for entry in stack.split(";") if _PLACEHOLDER not in entry)
    return tuple(Module(entry[2], entry[3], entry[1]) for entry in entries if entry)


def source_line(trace: str) -> tuple[str, str]:
    """Return ("model.py:41", "the code") for the innermost frame outside torch, or empty strings."""
    frames = _FRAME.findall(trace)
    if not frames:
        return "", ""
    path, line, code = ([frame for frame in frames if not _NOT_THE_USERS.search(frame[0])] or frames)[-1]
    return re.split(r"[/\\]", path)[-1] + f":{line}", code.strip()
