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
    parts = [found] if is_folder_summary else list(_parts(found))
    for position, part in enumerate(parts):
        if position:
            print()
        if part.graph is None:
            print_sections(_whole(it) if everything else it for it in _shown(part, len(parts) > 1))
        else:
            print_sections(it for key, it in part.sections.items() if key != "module")
            _print_graph([f"# {part.head.title}"] * (len(parts) > 1) + part.graph)
    if found.command:
        print()
        print_line(found.command)
    if found.warnings:
        print()
    for warning in found.warnings:
        print_line(f"warning: {warning}", "")


def _parts(found: Inspection) -> Iterator[Inspection]:
    if found.sections or found.graph is not None:
        yield found
    yield from found.models.values()


def _shown(part: Inspection, is_one_of_several: bool) -> Iterator[Section]:
    if part.head.lines or is_one_of_several:
        yield part.head
    yield from (it for it in part.sections.values() if it.lines or any(table.rows for table in it.tables))


def _whole(section: Section) -> Section:
    return section._replace(tables=[table._replace(limit=None) for table in section.tables])


def _print_graph(lines: Sequence[str]) -> None:
    width, coloured = columns(), is_coloured()
    for line in map(plain, lines):
        text = "\n".join(lead + piece for lead, piece in hanging(line, width)) if width else line
        print(styled(text, "cyan") if coloured and line.lstrip().startswith("#") else text)
