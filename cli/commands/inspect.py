from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    source: Annotated[Path, Argument(metavar="IN.pt2")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a program's signature, weights and ops."""
    from lowering import inspection
    from lowering.ir import storage

    from ..views.terminal import print_json, print_sections

    program = storage.load(source)
    sections = inspection.sections(program)
    if as_json:
        print_json(inspection.to_json(program, sections))
    else:
        print_sections(sections.values())
