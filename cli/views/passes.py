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


def _read_help(pass_class: type[Pass]) -> str:
    return cleandoc(pass_class.__doc__ or pass_class.name)


def _spell_default(option: options.Option) -> str | None:
    return None if option.default in (None, (), "", options.REQUIRED) else options.text_of(option.default)


def to_json(pass_classes: list[type[Pass]]) -> dict[str, Any]:
    def entry(pass_class: type[Pass]) -> dict[str, Any]:
        return {
            "name": pass_class.name,
            "fidelity": str(pass_class.fidelity),
            "built_in": pass_class.name in registry.names(),
            "writes_folder": pass_class.writes_folder,
            "help": _read_help(pass_class),
            "options": [
                {"name": option.name, "takes": option.takes, "default": _spell_default(option), "help": option.help}
                for option in options.options_of(pass_class).values()
            ],
        }

    return {"version": 1, "passes": list(map(entry, pass_classes))}


def print_list(pass_classes: list[type[Pass]]) -> None:
    def section(title: str, *, built_in: bool) -> list[Section]:
        rows = [
            (pass_class.name, str(pass_class.fidelity), _read_help(pass_class).partition("\n")[0])
            for pass_class in pass_classes
            if (pass_class.name in registry.names()) == built_in
        ]
        return [Section(title, tables=[Table("", ["pass", "fidelity", "what it does"], rows, None)])] if rows else []

    print_sections([*section("Passes", built_in=True), *section("Plug-ins", built_in=False)])
    print("\n`lower-model passes NAME` explains a pass and its options.")


def print_pass(pass_class: type[Pass]) -> None:
    print(styled(plain(pass_class.name), "bold"), f"({pass_class.fidelity}: {_FIDELITIES[pass_class.fidelity]})")
    for paragraph in _read_help(pass_class).split("\n\n"):
        # A docstring's lines are as long as the source's, but for indented ones and items, which stay apart.
        for line in re.sub(r"\n(?![ -])", " ", paragraph).split("\n"):
            _print_wrapped(line, "  ")
        print()
    known = options.options_of(pass_class).values()
    print(styled("Options", "bold") if known else "It takes no options.")
    for option in known:
        default = _spell_default(option)
        note = "required" if option.default is options.REQUIRED else default and f"default: {default}"
        _print_wrapped(f"{option.name}={option.takes}" + (f"  ({note})" if note else ""), "  ", "cyan")
        _print_wrapped(option.help, "      ")


def _print_wrapped(text: str, indent: str, style: str = "") -> None:
    width = min(columns() or _WIDEST, _WIDEST) - len(indent)
    for line in layout.wrap(plain(text), width) if text else ():
        print(indent + styled(line, style))
