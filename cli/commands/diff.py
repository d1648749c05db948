import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from lowering.errors import BadInput


class When(StrEnum):
    auto = "auto"
    always = "always"
    never = "never"


def command(
    paths: Annotated[list[str], Argument(metavar="A.pt2 B.pt2", help="Two programs, or two folders of programs.")],
    stat: Annotated[bool, Option("--stat", help="Print only the summary.")] = False,
    modules: Annotated[
        list[str] | None, Option("--module", "-m", metavar="PATH", help="Only this module, or glob. May be repeated.")
    ] = None,
    context: Annotated[int, Option("--context", "-U", metavar="N", min=0, help="Lines around each change.")] = 2,
    everything: Annotated[bool, Option("--all", help="Fold no repeated change, and shorten nothing.")] = False,
    quick: Annotated[bool, Option("--quick", help="Read no weight: believe the CRCs in the files.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print nothing: only the status tells.")] = False,
    color: Annotated[When, Option(help="When to use colour.")] = When.auto,
    git: Annotated[bool, Option("--git", help="Take the arguments that git gives a diff driver.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how two programs differ, by structure.

    Renamed nodes are no change, and a change that many blocks share is shown once.

    Examples:
      lower-model diff model.pt2 real.pt2
      lower-model diff model.pt2 real.pt2 --stat
      lower-model diff model.pt2 real.pt2 --module '*.layers.0.self_attn' -U 5

    Exit status: 0 the same; 1 they differ; 2 bad usage or input.
    """
    from lowering.tools.diff.files import compare_paths

    from ..views.diff import print_diff, print_lone_file
    from ..views.terminal import print_json

    if color is When.never:
        os.environ["NO_COLOR"] = "1"
    elif color is When.always:
        os.environ.update(NO_COLOR="", FORCE_COLOR="1")
    elif git and os.environ.get("GIT_PAGER_IN_USE") == "true":
        os.environ.setdefault("FORCE_COLOR", "1")
    labels = None
    if git:
        if len(paths) not in (1, 7, 9):
            raise BadInput("--git takes the 7 arguments that git gives a diff driver", hint="docs/diff.md sets it up")
        if len(paths) == 1 or os.devnull in (paths[1], paths[4]):
            print_lone_file(paths[0], *paths[1:5:3])
            return
        labels, paths = (f"a/{paths[0]}", f"b/{paths[7 if paths[7:] else 0]}"), [paths[1], paths[4]]
    if len(paths) != 2:
        raise BadInput(f"diff takes two programs, not {len(paths)}", hint="`lower-model diff --help` shows the usage")
    options = {"context": None if stat or quiet else context, "modules": modules or (), "fold": not everything}
    diff = compare_paths(Path(paths[0]), Path(paths[1]), labels, quick=quick, **options)
    if as_json:
        print_json(diff.to_json())
    elif not quiet:
        print_diff(diff, everything=everything)
    raise Exit(int(diff.differs and not git))  # git takes any other status than 0 for a crash
