"""Write what each output was made from, as rules that `make` includes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lowering.errors import BadInput

# Make has no way to quote these, or reads the name as a member of an archive or as a special target.
_UNSPEAKABLE = re.compile(r"[\x00-\x1f\x7f;|\\]|\)$|&$|^~| $|^\.[A-Z_]+$")
_DIRECTIVES = re.compile(
    r"-?s?include|define|undefine|endef|if\w+|else|endif|(un)?export|override|private|vpath|-?load"
)


def text(rules: Mapping[Path, Sequence[Path]]) -> str:
    """`rules` gives each output its input, and then the other files that it needs."""
    lines = []
    for target, needs in rules.items():
        others = [_quoted(it) for it in dict.fromkeys(needs) if it != target]
        lines.append(" ".join([_quoted(target, as_target=True) + ":", *others]))
    # With an empty rule, as from `cc -MP`, a plan that has been deleted or renamed is no error for make.
    settings = dict.fromkeys(it for needs in rules.values() for it in needs[1:])
    return "".join(f"{line}\n" for line in (*lines, *(_quoted(it, as_target=True) + ":" for it in settings)))


def _quoted(path: Path, *, as_target: bool = False) -> str:
    name = str(path)
    if _UNSPEAKABLE.search(name):
        raise BadInput(f"--depfile: make has no way to spell the name {name!r}")
    if _DIRECTIVES.fullmatch(name):
        return f"./{name}"
    name = re.sub(r"[ #:*?\[\]%]" if as_target else r"[ #:*?\[\]]", r"\\\g<0>", name).replace("$", "$$")
    return name.replace("=", "$(strip =)")  # a bare one would make the line an assignment
