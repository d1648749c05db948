from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    grid: Annotated[str, Argument(metavar="GRID", help="Frames, height and width in patches: 1x6x10+2x4x4.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.safetensors", help="The file to write.")],
    merge: Annotated[
        str | None, Option(metavar="N[+N...]", help="Merge size, or one for each image. Default: the config's, or 2.")
    ] = None,
    window: Annotated[int | None, Option(metavar="N", help="Side of an attention window, in pixels.")] = None,
    patch: Annotated[int | None, Option(metavar="N", help="Side of a patch, in pixels.")] = None,
    side: Annotated[int | None, Option(metavar="N", help="Side of the square position table.")] = None,
    config: Annotated[Path | None, Option(metavar="FILE", help="A Hugging Face config.json with the sizes.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Write the index tensors of an image grid.

    They are for a host that feeds them to a vision tower.

    Examples:
      lower-model grid 1x32x32 --merge 2 -o grid.safetensors
      lower-model grid 1x6x10+2x4x4 --config config.json -o grid.safetensors
    """
    from lowering.authoring.grids import files
    from lowering.authoring.grids.config import find_file
    from lowering.driver import planning

    from ..views.sections import print_sections
    from ..views.terminal import print_json

    planning.check_output(output, [find_file(config)] if config else [])
    section = files.write(output, grid, config, merge, window, patch, side)
    if as_json:
        print_json(section.data)
    else:
        print_sections([section])
