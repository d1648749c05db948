from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import completion


def command(
    source: Annotated[Path, Argument(metavar="IN", help="A .pt2 file that fails.", readable=False)],
    output: Annotated[Path, Option("-o", "--output", metavar="SMALL.pt2", help="Where the small program goes.")],
    target: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="It fails if this back end refuses it, crashes, hangs or gives other numbers.",
            autocompletion=completion.targets,
        ),
    ] = None,
    test: Annotated[
        str | None, Option(metavar="COMMAND", help="It fails if this shell command does. {} is the program's path.")
    ] = None,
    script: Annotated[
        Path | None, Option(metavar="FILE.py", help="Also write a script that shows the failure, for a bug report.")
    ] = None,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Leave the model's weights out, if it fails without them.")
    ] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", help="A try that takes longer has hung.")] = 300,
    time_limit: Annotated[float, Option(metavar="SECONDS", help="Then write the best so far.")] = 3600,
    imports: Annotated[
        list[str] | None, Option("--import", metavar="MODULE", help="Import a module or .py file of custom ops.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Shrink a program while it still fails.

    The result is a valid .pt2 of a few nodes, whose samples are the values that flowed there. Ctrl-C writes the best
    so far.

    Examples:
      lower-model reduce model.pt2 -o small.pt2 --target executorch --script report.py --random-weights
      lower-model reduce model.pt2 -o small.pt2 --test 'python compile.py {}'

    Exit status: 0 done; 2 bad usage or input, or the program does not fail.
    """
    import contextlib
    import sys

    from lowering.driver import reducing
    from lowering.support import plugins
    from lowering.targets import reading

    from ..views.progress import Progress
    from ..views.sections import print_sections
    from ..views.terminal import print_json, print_warning

    found = None if target is None else reading.find(target)
    task = reducing.Task(source, output, found, test, script, random_weights, timeout, time_limit)
    with contextlib.redirect_stdout(sys.stderr), Progress(enabled=not quiet) as progress:
        plugins.import_modules(imports)
        result, interruption = reducing.run(task, progress.show)
    if as_json:
        print_json(result.to_json())
    elif not quiet:
        print_sections([result.to_section()])
    for warning in result.warnings if quiet or as_json else ():
        print_warning(warning)
    if interruption:
        raise interruption
