"""What `inspect` found, for people. The obstacles and warnings come last, where they stay on the screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lowering.support.sections import Section
from lowering.tools.inspection import Inspection

from .listing import hanging
from .sections import print_sections
from .terminal import columns, is_coloured, plain, print_line, styled


def print_inspection(found: Inspection, *, everything: bool = False) -> None:
    is_folder_summary = bool(found.head.tables)
    parts = [found] if is_folder_summary else list(_list_parts(found))
    for position, part in enumerate(parts):
        if position:
            print()
        if part.graph is None:
            shown = _select_sections(part, len(parts) > 1)
            print_sections(map(_lift_row_limits, shown) if everything else shown)
        else:
            print_sections(section for key, section in part.sections.items() if key != "module")
            _print_graph([f"# {part.head.title}", *part.graph] if len(parts) > 1 else part.graph)
    if found.command:
        print()
        print_line(found.command)
    if found.warnings:
        print()
    for warning in found.warnings:
        print_line(f"warning: {warning}", "")


def _list_parts(found: Inspection) -> Iterator[Inspection]:
    if found.sections or found.graph is not None:
        yield found
    yield from found.models.values()


def _select_sections(part: Inspection, is_one_of_several: bool) -> Iterator[Section]:
    if part.head.lines or is_one_of_several:
        yield part.head
    for section in part.sections.values():
        if section.lines or any(table.rows for table in section.tables):
            yield section


def _lift_row_limits(section: Section) -> Section:
    return section._replace(tables=[table._replace(limit=None) for table in section.tables])


def _print_graph(lines: Sequence[str]) -> None:
    width, coloured = columns(), is_coloured()
    for line in map(plain, lines):
        text = "\n".join(lead + piece for lead, piece in hanging(line, width)) if width else line
        print(styled(text, "cyan") if coloured and line.lstrip().startswith("#") else text)
