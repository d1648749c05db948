"""How `--help` is laid out. Typer's own rich help takes longer to import than all the rest."""

from __future__ import annotations

from inspect import cleandoc
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


def split_help(docstring: str) -> dict[str, Any]:
    """A docstring's examples, and all after them, go below the options. Indented lines are not rewrapped."""
    paragraphs = cleandoc(docstring).split("\n\n")
    split = next((n for n, text in enumerate(paragraphs) if text.lstrip("\b\n").startswith("Example")), len(paragraphs))
    kept = ["\b\n" + text if "\n  " in text and not text.startswith("\b") else text for text in paragraphs]
    return {"help": "\n\n".join(kept[:split]), "epilog": "\n\n".join(kept[split:]) or None}


def _write_epilog(epilog: str | None, formatter: Any) -> None:
    if epilog:
        formatter.write_paragraph()
        formatter.write_text(epilog)


def _name_of(argument: TyperArgument) -> str:
    name = (argument.metavar or str(argument.name).upper()).strip("[.]") + ("..." if argument.nargs == -1 else "")
    return name if argument.required else f"[{name}]"


class Group(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_epilog(self.epilog, formatter)


class Command(TyperCommand):
    """Options are listed under the titles that their `rich_help_panel` gives."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(_name_of(param) for param in self.params if isinstance(param, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                groups["Arguments"] += [(_name_of(parameter), parameter.help)] if parameter.help else []
            elif record := parameter.get_help_record(ctx):
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or "Options", []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_epilog(self.epilog, formatter)
