from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option


def command(
    reference: Annotated[Path, Argument(metavar="A.pt2", help="The original.")],
    candidate: Annotated[
        Path,
        Argument(metavar="B", help="A .pt2, .onnx, .pte, .tflite or .xml file, or a folder of partition or offload."),
    ],
    inputs: Annotated[Path | None, Option(metavar="FILE", help="A safetensors file of inputs, by name.")] = None,
    atol: Annotated[float | None, Option(metavar="X", help="Absolute tolerance. By default, by dtype.")] = None,
    rtol: Annotated[float | None, Option(metavar="X", help="Relative tolerance. By default, by dtype.")] = None,
    model: Annotated[str | None, Option(metavar="NAME", help="Only this model of an archive with several.")] = None,
    imports: Annotated[
        list[str] | None, Option("--import", metavar="MODULE", help="Import a module or .py file of custom ops.")
    ] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Give up after this long.")] = None,
    layers: Annotated[bool, Option("--layers", help="Also rank B's modules by the error that each adds.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing if they agree.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run two programs and compare their results.

    The inputs are A's samples, or seeded ones, and each dynamic dimension is tried at other sizes. A program with
    state is called twice. On a mismatch it names the first module whose values differ.

    Examples:
      lower-model verify model.pt2 real.pt2
      lower-model verify model.pt2 model.onnx
      lower-model verify float.pt2 quantized.pt2 --layers
      lower-model verify model.pt2 real.pt2 --inputs batch.safetensors --atol 1e-3

    Exit status: 0 they agree; 1 they differ; 2 bad usage or input; 3 nothing can be told.
    """
    from lowering.errors import BadInput
    from lowering.ir import storage
    from lowering.support import plugins
    from lowering.targets.backends import formats

    from ..views.terminal import print_json
    from ..views.verify import print_verification

    first, backend = storage.load(reference), formats.of_suffix(candidate.suffix)
    if layers and (backend or candidate.is_dir()):
        raise BadInput(f"--layers looks inside a .pt2 file, and {candidate} is none")
    if backend:
        backend.check_runnable(candidate)
    second = candidate if backend or candidate.is_dir() else storage.load(candidate)
    plugins.import_modules(imports)
    from lowering.tools.verification import compare  # only now, so that a bad file is refused before torch is loaded

    options: dict[str, Any] = {"inputs": inputs, "atol": atol, "rtol": rtol, "model": model, "timeout": timeout}
    result = (
        compare.verify_file(first, candidate, backend, **options)
        if backend
        else compare.verify(first, second, **options)
    )
    if layers and not isinstance(second, Path) and not any(row.problem for row in result.comparisons):
        result.layers = compare.rank_layers(first, second, inputs=inputs, model=model, timeout=timeout)
    if as_json:
        print_json(result.to_json())
    elif layers or not (quiet and result.ok):
        print_verification(result)
    raise Exit(0 if result.ok else 1)
