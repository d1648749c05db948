from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from .. import completion


def command(
    sources: Annotated[list[Path], Argument(metavar="IN...", help=".pt2 files, or folders of them.")],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="OUT", help="The file to write; a folder for partition or offload."),
    ] = None,
    out_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Write each output here, under its input's name.")
    ] = None,
    passes: Annotated[
        list[str] | None,
        Option(
            "-p",
            "--pass",
            metavar="PASS",
            help="NAME or NAME:key=value,key=value. Repeat it for more. `lower-model passes` lists them.",
            autocompletion=completion.passes,
        ),
    ] = None,
    recipes: Annotated[
        list[Path] | None, Option("--recipe", metavar="FILE", help="A TOML file of passes, which run before any -p.")
    ] = None,
    verify: Annotated[
        bool | None, Option(help="Run both programs, and write the output only if they agree.", show_default=False)
    ] = None,
    inputs: Annotated[Path | None, Option(metavar="FILE", help="A safetensors file of inputs for --verify.")] = None,
    atol: Annotated[float | None, Option(metavar="X", help="The absolute tolerance of --verify.")] = None,
    rtol: Annotated[float | None, Option(metavar="X", help="The relative tolerance of --verify.")] = None,
    require: Annotated[
        list[str] | None,
        Option(
            metavar="NAMES",
            help="Fail unless the output is so: any of real,static,core-aten.",
            autocompletion=completion.requirements,
        ),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Do the work and report it, but write no output.")] = False,
    dump_after: Annotated[
        list[str] | None,
        Option(metavar="PASS", help="Also write OUT.after-PASS.pt2.", autocompletion=completion.pass_names),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    reports: Annotated[
        list[Path] | None, Option("--report", metavar="FILE", help="Also write the report to a .json or .md file.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
    depfile: Annotated[
        Path | None, Option(metavar="FILE", help="Write the files that the output depends on, for make.")
    ] = None,
    workers: Annotated[
        int, Option("-j", "--jobs", metavar="N", help="Lower N inputs at once; 0 for one on each CPU.")
    ] = 1,
    keep_going: Annotated[
        bool, Option("--keep-going", "-k", help="Go on to the other inputs after a failure.")
    ] = False,
    imports: Annotated[
        list[str] | None,
        Option("--import", metavar="MODULE", help="Import a module or .py file of passes, rules or custom ops."),
    ] = None,
) -> None:
    """Apply passes to programs, in the order given.

    With no pass, the output is a checked copy. An output appears only when it is whole and has passed its checks.

    Examples:
      lower-model run model.pt2 -o real.pt2 -p complex --verify
      lower-model run model.pt2 -o edge.pt2 -p complex:io=keep -p prune
      lower-model run model.pt2 --recipe edge.toml --dry-run
      lower-model run models/ --out-dir build -p complex -j 4 --keep-going
    """
    arguments = locals()
    from ..running import Request, carry_out

    raise Exit(carry_out(Request(**{name: arguments[name] for name in Request._fields})))
