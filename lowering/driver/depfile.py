"""Write what each output was made from, as rules that `make` includes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from lowering.errors import BadInput

# Make has no way to quote a line break, or reads the name as a member of an archive or as a special target.
_UNSPEAKABLE = re.compile(r"[\0\n\r\v\f]|^[^(]+\(.+\)$|^\.[A-Z_]+$")
# Wildcards, a home folder, and the end of a list of an archive's members.
_NEEDS_GLOB = re.compile(r"[*?\[]|^~|\)$")
_DIRECTIVES = re.compile(
    r"-?s?include|define|undefine|endef|if\w+|else|endif|(un)?export|override|private|vpath|-?load"
)


def text(rules: Mapping[Path, Sequence[Path]]) -> str:
    """`rules` gives each output its input, and then the other files that it needs."""
    lines = [_spell_rule(target, [need for need in needs if need != target]) for target, needs in rules.items()]
    # With an empty rule, as from `cc -MP`, a plan that has been deleted or renamed is no error for make.
    settings = dict.fromkeys(need for needs in rules.values() for need in needs[1:])
    lines += [_spell_rule(setting, []) for setting in settings if _can_be_target(str(setting))]
    return "".join(f"{line}\n" for line in lines)


def _spell_rule(target: Path, needs: Sequence[Path]) -> str:
    head = _quote_name(str(target), as_target=True)
    colon = " :" if head.endswith(("&", "\\")) else ":"  # `&:` would group targets
    line = " ".join([head + colon, *(_quote_name(str(need)) for need in dict.fromkeys(needs))])
    # An empty list of order-only prerequisites keeps the last name whole.
    return f"{line} |" if needs and str(needs[-1]).endswith((" ", "\t", "\\")) else line


def _can_be_target(name: str) -> bool:
    """Make looks for a pattern's % in what a wildcard has matched, and by then no quote is left."""
    return "%" not in name or not _NEEDS_GLOB.search(name)


def _quote_name(name: str, *, as_target: bool = False) -> str:
    """Make unquotes in several steps, so this quotes for each of them, from its last to its first."""
    if _UNSPEAKABLE.search(name) or (as_target and not _can_be_target(name)):
        raise BadInput(f"--depfile: make has no way to spell the name {name!r}")
    if _DIRECTIVES.fullmatch(name):
        return f"./{name}"
    if _NEEDS_GLOB.search(name):
        name = re.sub(r"^~|\)$", r"[\g<0>]", re.sub(r"[*?\[\\]", r"\\\g<0>", name))
    name = _escape(name, r"[ \t:;%]" if as_target else r"[ \t:;|]")
    name = re.sub(r"\\+$", r"\g<0>\g<0>", name)
    name = _escape(name.replace("$", "$$"), "[#;]")
    # A bare = would make the line an assignment, and a bare tab would be read as a space.
    return name.replace("=", "$(strip =)").replace("\t", "$(subst x,\t,x)")


def _escape(name: str, special: str) -> str:
    """A backslash is itself, except in a run of them before a special character."""
    return re.sub(rf"(\\*)({special})", r"\1\1\\\2", name)
