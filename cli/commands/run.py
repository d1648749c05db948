from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .. import completion

_check = partial(Option, rich_help_panel="Checks")
_report = partial(Option, rich_help_panel="Reports")
_batch = partial(Option, rich_help_panel="Batches and make")
Texts = list[str] | None
Paths = list[Path] | None


def command(
    sources: Annotated[list[Path], Argument(metavar="IN", help=".pt2 files, or folders of them.", readable=False)],
    output: Annotated[
        str | None,
        Option(
            "-o",
            "--output",
            metavar="OUT",
            help="A .pt2, .onnx, .pte, .tflite, .xml or .mlpackage; a folder for partition or offload.",
        ),
    ] = None,
    passes: Annotated[
        Texts,
        Option(
            "-p",
            "--pass",
            metavar="PASS",
            help="NAME or NAME:key=value,key=value. Repeat it for more. `lower-model passes` lists them.",
            autocompletion=completion.passes,
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="Also choose and apply the passes that this back end needs. `lower-model targets` lists them.",
            autocompletion=completion.targets,
        ),
    ] = None,
    encodings: Annotated[
        Path | None, Option(metavar="FILE", help="With qdq:mode=fold and an .onnx output: write AIMET encodings.")
    ] = None,
    recipes: Annotated[
        Paths, Option("--recipe", metavar="FILE", help="A TOML file of passes; any -p follow them.")
    ] = None,
    imports: Annotated[
        Texts, Option("--import", metavar="MODULE", help="A module or .py file of passes, rules or ops.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Do the work and report it; write no output.")] = False,
    verify: Annotated[
        bool | None, _check(help="Run both programs; write only if they agree.", show_default=False)
    ] = None,
    inputs: Annotated[Path | None, _check(metavar="FILE", help="A safetensors file of inputs for --verify.")] = None,
    atol: Annotated[float | None, _check(metavar="X", help="The absolute tolerance of --verify.")] = None,
    rtol: Annotated[float | None, _check(metavar="X", help="The relative tolerance of --verify.")] = None,
    require: Annotated[
        Texts,
        _check(
            metavar="NAMES",
            help="Fail unless the output is all of these: any of real,static,core-aten,clean-qdq.",
            autocompletion=completion.requirements,
        ),
    ] = None,
    as_json: Annotated[bool, _report("--json", help="Print the report as JSON.")] = False,
    reports: Annotated[Paths, _report("--report", metavar="FILE", help="Also write it to a .json or .md file.")] = None,
    diff: Annotated[bool, _report("--diff", help="Show the diff of each pass.")] = False,
    dump_after: Annotated[
        Texts, _report(metavar="PASS", help="Also write OUT.after-PASS.pt2.", autocompletion=completion.pass_names)
    ] = None,
    quiet: Annotated[bool, _report("--quiet", "-q", help="Print only warnings and errors.")] = False,
    out_dir: Annotated[
        Path | None, _batch(metavar="DIR", help="Write each output here, under its input's name.")
    ] = None,
    format: Annotated[
        str | None,
        _batch(
            metavar="EXT",
            help="What --out-dir gets: pt2, onnx, pte, tflite, xml or mlpackage.",
            autocompletion=completion.formats,
        ),
    ] = None,
    workers: Annotated[int, _batch("-j", "--jobs", metavar="N", help="Workers; 0 for one on each CPU.")] = 1,
    keep_going: Annotated[
        bool, _batch("--keep-going", "-k", help="Go on to the other inputs after a failure.")
    ] = False,
    depfile: Annotated[Path | None, _batch(metavar="FILE", help="Write what the output depends on, for make.")] = None,
) -> None:
    """Apply passes to programs, in the order given.

    With no pass, the output is a checked copy. An output appears only when it is whole and has passed its checks.

    Examples:
      lower-model run model.pt2 -o model.onnx --verify
      lower-model run model.pt2 -o ready.pt2 --target executorch
      lower-model run model.pt2 -o real.pt2 -p complex --verify
      lower-model run model.pt2 -o edge.pt2 -p complex:io=keep -p prune
      lower-model run model.pt2 --recipe edge.toml --dry-run
      lower-model run models/ --out-dir build -p complex -j 4 --keep-going
    """
    arguments = locals()
    from ..request import Request
    from ..running import carry_out

    raise Exit(carry_out(Request(**{name: arguments[name] for name in Request._fields})))
