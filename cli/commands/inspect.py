from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import completion


def command(
    source: Annotated[Path, Argument(metavar="IN.pt2", help="A program, or a folder of partition or offload.")],
    target: Annotated[
        str | None,
        Option(
            "--target",
            "-t",
            metavar="NAME|FILE",
            help="List what this back end will refuse.",
            autocompletion=completion.targets,
        ),
    ] = None,
    graph: Annotated[bool, Option("--graph", help="Print the graph as text.")] = False,
    blocks: Annotated[bool, Option("--blocks", help="Show the modules, and the stacks of blocks.")] = False,
    module: Annotated[str | None, Option("--module", "-m", metavar="PATH", help="Show one module.")] = None,
    qparams: Annotated[bool, Option("--qparams", help="Show each tensor's quantization parameters.")] = False,
    model: Annotated[str | None, Option(metavar="NAME", help="Only this model of an archive with several.")] = None,
    check: Annotated[bool, Option("--check", help="Read all weights of a large file, to find damage.")] = False,
    everything: Annotated[bool, Option("--all", help="Shorten no table.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a program, and what keeps it from a back end.

    It shows the signature, weights, ops and history, a line for each target, then the obstacles and the `run`
    command that removes them.
    It warns of anything in the file that torch.export.load would execute.

    Examples:
      lower-model inspect model.pt2
      lower-model inspect model.pt2 --target executorch
      lower-model inspect model.pt2 --blocks
      lower-model inspect model.pt2 --graph --module model.layers.0.self_attn
    """
    from lowering.driver.pipeline import blaming_input
    from lowering.ir import storage
    from lowering.targets import reading
    from lowering.tools import inspection

    from ..views.inspect import print_inspection
    from ..views.terminal import print_json

    chosen = None if target is None else reading.find(target)
    request = inspection.Request(graph, blocks, qparams, module, model, check, not as_json, chosen, everything)
    with blaming_input(lambda: storage.load(source)):
        found = inspection.inspect(source, request)
    if as_json:
        print_json(found.to_json())
    else:
        print_inspection(found, everything=everything)
