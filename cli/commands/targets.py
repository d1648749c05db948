from typing import Annotated

from typer import Argument, Option

from .. import completion


def command(
    name: Annotated[
        str | None, Argument(metavar="[NAME|FILE]", help="A target to show.", autocompletion=completion.targets)
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the targets, or show one's limits and ops.

    A target of your own is a TOML file, which this command also checks.

    Examples:
      lower-model targets
      lower-model targets executorch
      lower-model targets npu.toml
    """
    from lowering.targets import reading
    from lowering.tools import targets

    from ..views.sections import print_sections
    from ..views.terminal import print_json

    section = targets.overview() if name is None else targets.details(reading.find(name))
    if as_json:
        print_json(section.data)
        return
    print_sections([section])
    if name is None:
        print("\n`lower-model targets NAME` shows a target's limits and ops.")
