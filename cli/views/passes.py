"""The list of passes, and the help of one."""

from __future__ import annotations

import re
from inspect import cleandoc
from typing import Any

from lowering.passes import options, registry
from lowering.passes.base import Pass
from lowering.support.sections import Section, Table

from . import layout
from .sections import print_sections
from .terminal import columns, plain, styled

_WIDEST = 100
_FIDELITIES = {"exact": "the same bits", "rounding": "the same up to rounding", "lossy": "within a stated bound"}


def _help(kind: type[Pass]) -> str:
    return cleandoc(kind.__doc__ or kind.name)


def _default(option: options.Option) -> str | None:
    return None if option.default in (None, (), "", options.REQUIRED) else options.text_of(option.default)


def to_json(kinds: list[type[Pass]]) -> dict[str, Any]:
    def entry(kind: type[Pass]) -> dict[str, Any]:
        return {
            "name": kind.name,
            "fidelity": str(kind.fidelity),
            "built_in": kind.name in registry.names(),
            "writes_folder": kind.writes_folder,
            "help": _help(kind),
            "options": [
                {"name": it.name, "takes": it.takes, "default": _default(it), "help": it.help}
                for it in options.options_of(kind).values()
            ],
        }

    return {"version": 1, "passes": list(map(entry, kinds))}


def print_list(kinds: list[type[Pass]]) -> None:
    def section(title: str, *, built_in: bool) -> list[Section]:
        chosen = (it for it in kinds if (it.name in registry.names()) == built_in)
        rows = [(it.name, str(it.fidelity), _help(it).partition("\n")[0]) for it in chosen]
        return [Section(title, tables=[Table("", ["pass", "fidelity", "what it does"], rows, None)])] if rows else []

    print_sections([*section("Passes", built_in=True), *section("Plug-ins", built_in=False)])
    print("\n`lower-model passes NAME` explains a pass and its options.")


def print_pass(kind: type[Pass]) -> None:
    print(styled(plain(kind.name), "bold"), f"({kind.fidelity}: {_FIDELITIES[kind.fidelity]})")
    for paragraph in _help(kind).split("\n\n"):
        # A docstring's lines are as long as the source's, but for indented ones and items, which stay apart.
        for line in re.sub(r"\n(?![ -])", " ", paragraph).split("\n"):
            _print_wrapped(line, "  ")
        print()
    known = options.options_of(kind).values()
    print(styled("Options", "bold") if known else "It takes no options.")
    for option in known:
        note = "required" if option.default is options.REQUIRED else (text := _default(option)) and f"default: {text}"
        _print_wrapped(f"{option.name}={option.takes}" + (f"  ({note})" if note else ""), "  ", "cyan")
        _print_wrapped(option.help, "      ")


def _print_wrapped(text: str, indent: str, style: str = "") -> None:
    width = min(columns() or _WIDEST, _WIDEST) - len(indent)
    for line in layout.wrap(plain(text), width) if text else ():
        print(indent + styled(line, style))
