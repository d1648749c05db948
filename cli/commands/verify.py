from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def command(
    reference: Annotated[Path, Argument(metavar="A.pt2")],
    candidate: Annotated[Path, Argument(metavar="B.pt2", help="A program, or a folder of partition or offload.")],
    inputs: Annotated[Path | None, Option(help="A safetensors file of inputs, by name.")] = None,
    atol: Annotated[float | None, Option(min=0, help="Absolute tolerance.")] = None,
    rtol: Annotated[float | None, Option(min=0, help="Relative tolerance.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run two programs and compare their results."""
    from lowering.ir import storage
    from lowering.sections import Section

    from ..views.terminal import print_json, print_sections

    first, second = storage.load(reference), candidate if candidate.is_dir() else storage.load(candidate)
    from lowering.verification import compare

    result = compare.verify(first, second, inputs=inputs, atol=atol, rtol=rtol)
    if as_json:
        print_json(result.to_json())
    else:
        lines = [str(result)] if result else [str(row) for row in result.comparisons if not row.ok]
        print_sections([Section("Verified" if result else "The programs differ", [*lines, *result.notes])])
    raise Exit(0 if result else 1)
