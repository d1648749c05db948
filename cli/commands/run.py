from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def command(
    source: Annotated[Path, Argument(metavar="IN.pt2")],
    output: Annotated[Path, Option("-o", "--output", help="The file, or folder, to write.")],
    passes: Annotated[list[str] | None, Option("-p", "--pass", help="NAME or NAME:key=value,key=value.")] = None,
    verify: Annotated[bool, Option("--verify", help="Run both programs, and write only if they agree.")] = False,
    inputs: Annotated[Path | None, Option(help="A safetensors file of inputs for --verify.")] = None,
    atol: Annotated[float | None, Option(min=0, help="Absolute tolerance of --verify.")] = None,
    rtol: Annotated[float | None, Option(min=0, help="Relative tolerance of --verify.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Apply passes to a program, in the order given."""
    from lowering import job
    from lowering.passes import registry

    from ..views.report import print_report
    from ..views.terminal import print_json

    steps = tuple(map(registry.parse, passes or ()))
    try:
        report = job.run(job.Job(source, output, steps, verify, inputs, atol, rtol))
    except job.Unverified as error:
        if as_json:
            print_json(error.report.to_json())
        raise
    if as_json:
        print_json(report.to_json())
    else:
        print_report(report)
