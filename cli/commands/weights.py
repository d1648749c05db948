from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    source: Annotated[Path, Argument(metavar="IN.pt2")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.safetensors", help="The file to write.")],
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Write only these modules or @kinds.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave out these modules or @kinds.")] = None,
    state_dict: Annotated[bool, Option("--state-dict", help="Leave out constants and non-persistent buffers.")] = False,
    tied_once: Annotated[bool, Option("--tied-once", help="Write tied weights under their first name only.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Write a program's weights to a safetensors file.

    Each is named by its module path.

    Examples:
      lower-model weights model.pt2 -o model.safetensors --state-dict
      lower-model weights model.pt2 -o attention.safetensors --only @attention
    """
    from lowering.driver import planning
    from lowering.errors import BadInput
    from lowering.ir import storage
    from lowering.tools.weights import export

    from ..views.sections import print_sections
    from ..views.terminal import print_json

    if output.suffix == ".pt2":
        raise BadInput(f"{output} would be a safetensors file, not a program", hint="-o FILE.safetensors")
    planning.check_output(output, [source])
    program = storage.load(source)
    only, skip = ([pattern for entry in given or () for pattern in entry.split("+")] for given in (only, skip))
    section = export(program, output, only=only, skip=skip, state_dict=state_dict, tied_once=tied_once)
    if as_json:
        print_json({"version": 1, **section.data})
    else:
        print_sections([section])
